//! Running the recipes, and describing what they have made.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use data_encoding::HEXLOWER;
use sha2::{Digest, Sha256};
use umbra_attest::{Expected, MeasurementsFile};
use umbra_ledger::act::CvmRole;
use umbra_rules::Name;
use umbra_store::{AtPath, files};
use url::Url;

use super::{
    CvmImage, FIRMWARE, LOCK, Lock, MEASUREMENTS, PREFIX, PROVENANCE, binary, firmware, measure,
    papers, sha256,
};
use crate::build::{Progress, apart, follow};
use crate::{ImageError, sandbox};

macro_rules! recipes {
    ($($name:literal),+) => { [$(($name, include_str!(concat!("../../cvm/", $name)))),+] };
}

const RECIPES: [(&str, &str); 9] = recipes![
    "build.sh",
    "disks.sh",
    "lock.sh",
    "packages",
    "sandbox.sh",
    "guest/dhcp.sh",
    "guest/init.sh",
    "guest/initrd.sh",
    "guest/power-button.sh"
];
const BILL: &str = "sbom.cdx.json";

/// What a build goes by.
#[derive(Debug)]
pub struct CvmBuild<'a> {
    /// Where images and downloads are kept.
    pub cache: &'a Path,
    /// The packages.
    pub lock: Lock,
    /// Where Debian's come from, if not from this machine's own source. It changes no byte.
    pub mirror: Option<Url>,
}

impl CvmBuild<'_> {
    /// Builds into the cache, unless these inputs have been built already.
    pub fn cached(&self, report: &mut dyn FnMut(&Progress)) -> Result<CvmImage, ImageError> {
        let images = self.cache.join("images");
        let inputs = short_digest(format!("{}\n{}", sha256(&binary())?, self.lock));
        let link = images.join(format!("inputs-{inputs}"));
        let _alone = self.alone(report)?;
        if let Ok(folder) = link.canonicalize() {
            return Ok(CvmImage(folder));
        }
        // The sandbox is most of the work, and a new binary seldom changes it.
        let pins = ["sandbox", "tools"].map(|set| {
            Vec::from_iter(self.lock.pins().iter().filter(|it| it.is_in(set)).map(|it| &it.digest))
        });
        let recipes = RECIPES.iter().filter(|it| ["build.sh", "sandbox.sh"].contains(&it.0));
        let inputs = format!("{pins:?}{:?}{}", recipes.collect::<Vec<_>>(), sandbox::CUSTOMIZE);
        let (id, draft) =
            self.build(&images.join(format!("sandbox-{}.erofs", short_digest(inputs))), report)?;
        let folder = images.join(id.as_str());
        files::remove(&folder)?;
        fs::rename(draft.path(), &folder).at(&folder)?;
        files::remove(&link)?;
        std::os::unix::fs::symlink(id.as_str(), &link).at(&link)?;
        files::remove(&self.work())?;
        Ok(CvmImage(folder))
    }

    /// Builds with nothing reused but downloads, and lets `look` see the result before it is deleted.
    pub fn afresh<T>(
        &self,
        report: &mut dyn FnMut(&Progress),
        look: impl FnOnce(&CvmImage) -> T,
    ) -> Result<T, ImageError> {
        let _alone = self.alone(report)?;
        let seen = look(&self.build(&self.work().join("sandbox.erofs"), report)?.1);
        files::remove(&self.work())?;
        Ok(seen)
    }

    /// A lock for what Debian and npm have today, with these packages added to the sandbox.
    pub fn relock(&self, packages: &[String]) -> Result<String, ImageError> {
        if let Some(odd) = packages.iter().find(|name| !sandbox::is_package(name)) {
            return Err(ImageError::NotAPackage(odd.clone()));
        }
        umbra_sandbox::program("npm", "npm")?;
        let _alone = self.alone(&mut |_| {})?;
        let mut command = Command::new("bash");
        self.lay_out(command.arg("lock.sh").args(packages).env("LC_ALL", "C"))?;
        let output = command.output().at(&self.work())?;
        files::remove(&self.work())?;
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            false => Err(ImageError::Build(String::from_utf8_lossy(&output.stderr).into_owned())),
        }
    }

    fn work(&self) -> PathBuf {
        self.cache.join("images/cvm.draft")
    }

    fn alone(&self, report: &mut dyn FnMut(&Progress)) -> Result<File, ImageError> {
        files::create_folder(&self.cache.join("images"))?;
        crate::build::alone(&self.work().with_extension("lock"), report)
    }

    /// Writes the recipes out, and has `command` run among them.
    fn lay_out(&self, command: &mut Command) -> Result<(), ImageError> {
        let work = self.work();
        let lock = self.lock.to_string();
        let mirror =
            self.mirror.clone().map_or_else(|| crate::apt::debian_mirror(self.cache), Ok)?;
        files::remove(&work)?;
        files::create_folder(&work.join("guest"))?;
        let more = [
            (LOCK, &*lock),
            ("customize.sh", sandbox::CUSTOMIZE),
            ("sandbox-packages", sandbox::PACKAGES),
        ];
        for (name, text) in RECIPES.into_iter().chain(more) {
            fs::write(work.join(name), text).at(&work)?;
        }
        command.current_dir(work).env("MIRROR", mirror.as_str().trim_end_matches('/'));
        Ok(())
    }

    fn build(
        &self,
        sandbox: &Path,
        report: &mut dyn FnMut(&Progress),
    ) -> Result<(Name, CvmImage), ImageError> {
        if umbra_sandbox::is_rootless() || std::env::consts::ARCH != "x86_64" {
            return Err(ImageError::CannotBuildCvm);
        }
        let work = self.work();
        let mut command = Command::new("unshare");
        self.lay_out(apart(&mut command).args(["bash", "build.sh"]))?;
        fs::copy(binary(), work.join("umbra")).at(&work)?;
        command.env("DEBS", self.cache.join("debs")).env("SANDBOX", sandbox);
        let image = CvmImage(work.join("out"));
        let built = follow(command, report).at(&work)?.map_err(ImageError::Build);
        report(&Progress { stage: "measuring".into(), ..Progress::default() });
        let id = built
            .and_then(|()| self.describe(&image))
            .inspect_err(|_| drop(files::remove(&work)))?;
        Ok((id, image))
    }

    /// Names and measures the image, and writes its papers.
    fn describe(&self, image: &CvmImage) -> Result<Name, ImageError> {
        let at = |name: &str| image.0.join(name);
        let unmeasurable =
            |path: &Path| Err("it is not laid out as expected, so it cannot be measured").at(path);
        let mut roles = BTreeMap::new();
        for role in [CvmRole::Dev, CvmRole::Gateway] {
            let disk = image.disk(role);
            let program = at(&format!("{role}.efi"));
            let mut table = vec![0; measure::TABLE];
            File::open(&disk).and_then(|mut it| it.read_exact(&mut table)).at(&disk)?;
            let registers = measure::registers(&table, &fs::read(&program).at(&program)?);
            roles.insert(role, registers.map_or_else(|| unmeasurable(&program), Ok)?);
            files::remove(&program)?;
        }
        let firmware = firmware::mrtd(&fs::read(image.firmware()).at(&image.firmware())?);
        let firmware = firmware.ok_or("it is not a TDX firmware").at(&image.firmware())?;

        let mut digests = BTreeMap::new();
        for name in ["dev.raw", "gateway.raw", FIRMWARE] {
            digests.insert(name, sha256(&at(name))?);
        }
        let id = format!("{PREFIX}{}", short_digest(digests.values().cloned().collect::<String>()));
        let (id, binary): (Name, _) = (id.parse().at(&image.0)?, sha256(&binary())?);
        let measurements = MeasurementsFile::of_build(id.clone(), Expected { firmware, roles });
        let papers = [
            (LOCK, self.lock.to_string()),
            (MEASUREMENTS, format!("{:#}\n", serde_json::json!(measurements))),
            (BILL, format!("{:#}\n", papers::bill_of_materials(id.as_str(), &self.lock, &binary))),
        ];
        for (name, text) in papers {
            fs::write(at(name), text).at(&at(name))?;
            digests.insert(name, sha256(&at(name))?);
        }
        let provenance = papers::provenance(&digests, &self.lock, &binary);
        fs::write(at(PROVENANCE), format!("{provenance:#}\n")).at(&image.0)?;
        Ok(id)
    }
}

fn short_digest(text: String) -> String {
    HEXLOWER.encode(&Sha256::digest(text)[..8])
}

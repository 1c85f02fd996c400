//! Building a CVM image: running the scripts in `cvm/`, and measuring and describing the result.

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

use super::image::{
    CvmImage, FIRMWARE, LOCK, MEASUREMENTS, PREFIX, PROVENANCE, RUNNING_BINARY,
    running_binary_digest, sha256,
};
use super::lock::Lock;
use super::{firmware, measure, metadata};
use crate::build::{Progress, isolate, run_with_progress};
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
const SBOM: &str = "sbom.cdx.json";

/// The inputs of a CVM image's build.
#[derive(Debug)]
pub struct CvmBuild<'a> {
    /// Where images and downloads are kept.
    pub cache: &'a Path,
    /// The pinned packages.
    pub lock: Lock,
    /// The Debian mirror, by default this machine's own. The choice does not affect the image.
    pub mirror: Option<Url>,
}

impl CvmBuild<'_> {
    /// Builds into the cache, unless these inputs have been built already.
    pub fn cached(&self, report: &mut dyn FnMut(&Progress)) -> Result<CvmImage, ImageError> {
        let images = self.cache.join("images");
        let inputs = short_digest(format!("{}\n{}", running_binary_digest()?, self.lock));
        let link = images.join(format!("inputs-{inputs}"));
        let _lock = self.lock_cache(report)?;
        if let Ok(folder) = link.canonicalize() {
            return Ok(CvmImage(folder));
        }
        // The sandbox's file system is most of the work and rarely changes, so it is cached apart.
        let pins = ["sandbox", "editor", "tools"].map(|set| {
            Vec::from_iter(self.lock.pins().iter().filter(|it| it.is_in(set)).map(|it| &it.digest))
        });
        let recipes = RECIPES.iter().filter(|it| ["build.sh", "sandbox.sh"].contains(&it.0));
        let inputs = format!("{pins:?}{:?}{:?}", recipes.collect::<Vec<_>>(), sandbox::RECIPE);
        let id =
            self.build(&images.join(format!("sandbox-{}.erofs", short_digest(inputs))), report)?;
        let folder = images.join(id.as_str());
        files::remove(&folder)?;
        fs::rename(self.draft().path(), &folder).at(&folder)?;
        files::remove(&link)?;
        std::os::unix::fs::symlink(id.as_str(), &link).at(&link)?;
        files::remove(&self.work())?;
        Ok(CvmImage(folder))
    }

    /// Builds again, reusing only downloads, and passes the image to `inspect` before deleting it.
    pub fn rebuild<T>(
        &self,
        report: &mut dyn FnMut(&Progress),
        inspect: impl FnOnce(&CvmImage) -> T,
    ) -> Result<T, ImageError> {
        let _lock = self.lock_cache(report)?;
        self.build(&self.work().join("sandbox.erofs"), report)?;
        let outcome = inspect(&self.draft());
        files::remove(&self.work())?;
        Ok(outcome)
    }

    /// Generates a lock with today's versions, and adds `packages` to the sandbox.
    pub fn relock(&self, packages: &[String]) -> Result<String, ImageError> {
        sandbox::check_packages(packages)?;
        umbra_sandbox::program("npm", "npm")?;
        umbra_sandbox::program("pip", "python3-pip")?;
        let _lock = self.lock_cache(&mut |_| {})?;
        let mut command = Command::new("bash");
        self.prepare(command.arg("lock.sh").args(packages).env("LC_ALL", "C"))?;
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

    fn draft(&self) -> CvmImage {
        CvmImage(self.work().join("out"))
    }

    fn lock_cache(&self, report: &mut dyn FnMut(&Progress)) -> Result<File, ImageError> {
        files::create_folder(&self.cache.join("images"))?;
        crate::build::lock(&self.work().with_extension("lock"), report)
    }

    /// Writes the recipes into a clean work folder, and sets `command` up to run there.
    fn prepare(&self, command: &mut Command) -> Result<(), ImageError> {
        let work = self.work();
        let lock = self.lock.to_string();
        let mirror =
            self.mirror.clone().map_or_else(|| crate::apt::debian_mirror(self.cache), Ok)?;
        files::remove(&work)?;
        files::create_folder(&work.join("guest"))?;
        files::create_folder(&work.join("recipe"))?;
        sandbox::write_recipe(&work.join("recipe"), &lock)?;
        for (name, text) in RECIPES.into_iter().chain([(LOCK, &*lock)]) {
            fs::write(work.join(name), text).at(&work)?;
        }
        command.current_dir(work).env("MIRROR", mirror.as_str().trim_end_matches('/'));
        Ok(())
    }

    /// Builds [`Self::draft`] and returns its id. The file `sandbox` is reused if it exists.
    fn build(&self, sandbox: &Path, report: &mut dyn FnMut(&Progress)) -> Result<Name, ImageError> {
        if umbra_sandbox::is_rootless() || std::env::consts::ARCH != "x86_64" {
            return Err(ImageError::CannotBuildCvm);
        }
        self.lock.check_tools()?;
        let work = self.work();
        let mut command = Command::new("unshare");
        self.prepare(isolate(&mut command).args(["bash", "build.sh"]))?;
        fs::copy(RUNNING_BINARY, work.join("umbra")).at(&work)?;
        command.env("DEBS", self.cache.join("debs")).env("SANDBOX", sandbox);
        let built = run_with_progress(command, report).at(&work)?.map_err(ImageError::Build);
        report(&Progress { stage: "measuring".into(), ..Progress::default() });
        built
            .and_then(|()| self.describe(&self.draft()))
            .inspect_err(|_| drop(files::remove(&work)))
    }

    /// Computes the image's id, and writes its lock, measurements, SBOM and provenance.
    fn describe(&self, image: &CvmImage) -> Result<Name, ImageError> {
        let at = |name: &str| image.0.join(name);
        let mut roles = BTreeMap::new();
        for role in [CvmRole::Dev, CvmRole::Gateway] {
            let disk = image.disk(role);
            let program = at(&format!("{role}.efi"));
            let mut table = vec![0; measure::TABLE];
            File::open(&disk).and_then(|mut it| it.read_exact(&mut table)).at(&disk)?;
            let registers = measure::registers(&table, &fs::read(&program).at(&program)?);
            let unmeasurable = "the program has an unexpected layout, so it cannot be measured";
            roles.insert(role, registers.ok_or(unmeasurable).at(&program)?);
            files::remove(&program)?;
        }
        let firmware = firmware::mrtd(&fs::read(image.firmware()).at(&image.firmware())?);
        let firmware = firmware.ok_or("the file is not a TDX firmware").at(&image.firmware())?;

        let mut digests = BTreeMap::new();
        for name in ["dev.raw", "gateway.raw", FIRMWARE] {
            digests.insert(name, sha256(&at(name))?);
        }
        let id = format!("{PREFIX}{}", short_digest(digests.values().cloned().collect::<String>()));
        let id: Name = id.parse().at(&image.0)?;
        let binary = running_binary_digest()?;
        let measurements = MeasurementsFile::of_build(id.clone(), Expected { firmware, roles });
        let documents = [
            (LOCK, self.lock.to_string()),
            (MEASUREMENTS, format!("{:#}\n", serde_json::json!(measurements))),
            (
                SBOM,
                format!("{:#}\n", metadata::bill_of_materials(id.as_str(), &self.lock, &binary)),
            ),
        ];
        for (name, text) in documents {
            fs::write(at(name), text).at(&at(name))?;
            digests.insert(name, sha256(&at(name))?);
        }
        let provenance = metadata::provenance(&digests, &self.lock, &binary);
        fs::write(at(PROVENANCE), format!("{provenance:#}\n")).at(&image.0)?;
        Ok(id)
    }
}

fn short_digest(text: String) -> String {
    HEXLOWER.encode(&Sha256::digest(text)[..8])
}

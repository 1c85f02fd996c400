//! A quoting enclave in software.
//!
//! Its keys derive from the team's id, so anyone can forge its quotes and they prove nothing about
//! hardware. It exists so that an emulated team runs the same protocol and verifier as a real one.

mod pki;

use dcap_qvl::quote::{
    AuthData, AuthDataV4, CertificationData, Data, EnclaveReport, Header,
    QEReportCertificationData, Quote, Report, TDReport10,
};
use futures::future::BoxFuture;
use parity_scale_codec::Encode;
pub use pki::Edition;
use pki::{Key, Pki};
use sha2::{Digest, Sha256, Sha384};
use umbra_ledger::act::CvmRole;
use umbra_ledger::{BootRegisters, CvmId, Evidence, Register48, TeamId};
use umbra_rules::Name;

use crate::binding::Boot;
use crate::{Document, EventLog, QuoteError, Quoter, Rejection, ReportData};

const TEE_TYPE_TDX: u32 = 0x81;
const KEY_TYPE_P256: u16 = 2;
const PCK_CERTIFICATE_CHAIN: u16 = 5;
const QE_REPORT_CERTIFICATION: u16 = 6;
const DEBUG: u64 = 1;
const SEPT_VE_DISABLE: u64 = 1 << 28;
const QE_AUTHENTICATION: [u8; 32] = [0; 32];

/// A defect of an emulated machine, for testing that verifiers refuse it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Defect {
    /// The TD is debuggable, so its host can read its memory.
    Debug,
    /// The platform's certificate has been revoked.
    Revoked,
    /// The platform lacks a security update.
    OutOfDate,
}

/// One emulated trust domain.
pub struct Emulator {
    report: TDReport10,
    attestation_key: Key,
    certification: QEReportCertificationData,
    event_log: Vec<u8>,
}

impl Emulator {
    /// Emulates a machine that booted `image` as `cvm`.
    pub fn boot(
        team: &TeamId,
        cvm: &CvmId,
        role: CvmRole,
        image: &Name,
        defect: Option<Defect>,
    ) -> Self {
        let boot = measure(role, image);
        let debug = if defect == Some(Defect::Debug) { DEBUG } else { 0 };
        let report = TDReport10 {
            tee_tcb_svn: [0; 16],
            mr_seam: [0; 48],
            mr_signer_seam: [0; 48],
            seam_attributes: [0; 8],
            td_attributes: (SEPT_VE_DISABLE | debug).to_le_bytes(),
            xfam: [0; 8],
            mr_td: boot.mrtd.0,
            mr_config_id: [0; 48],
            mr_owner: [0; 48],
            mr_owner_config: [0; 48],
            rt_mr0: boot.rtmr0.0,
            rt_mr1: boot.rtmr1.0,
            rt_mr2: boot.rtmr2.0,
            rt_mr3: Boot { team: *team, cvm: *cvm }.register().0,
            report_data: [0; 64],
        };
        let attestation_key = Key::derive(team, "attestation");
        let (platform_key, chain) = Pki::of(team).platform(defect);
        let qe_report = qe_report(&attestation_key);
        let certification = QEReportCertificationData {
            qe_report,
            qe_report_signature: platform_key.sign_raw(&qe_report),
            qe_auth_data: Data::new(QE_AUTHENTICATION.into()),
            certification_data: CertificationData {
                cert_type: PCK_CERTIFICATE_CHAIN,
                body: Data::new(chain.into_bytes()),
            },
        };
        Self { report, attestation_key, certification, event_log: Vec::new() }
    }

    /// Replaces the RTMRs with those that `event_log` replays to, and attaches the log to quotes.
    pub fn measuring(mut self, event_log: &[u8]) -> Result<Self, Rejection> {
        let report = &mut self.report;
        [report.rt_mr0, report.rt_mr1, report.rt_mr2, report.rt_mr3] =
            EventLog::read(event_log)?.rtmrs().map(|register| register.0);
        Ok(Self { event_log: event_log.to_vec(), ..self })
    }

    /// An edition of the collateral for a team's emulated machines, in dcap-qvl's JSON format.
    pub fn collateral(team: &TeamId, edition: &Edition) -> String {
        serde_json::json!(Pki::of(team).collateral(edition)).to_string()
    }

    /// Evidence that carries `report_data`.
    pub fn evidence(&self, report_data: &ReportData) -> Evidence {
        let header = Header {
            version: 4,
            attestation_key_type: KEY_TYPE_P256,
            tee_type: TEE_TYPE_TDX,
            qe_svn: 0,
            pce_svn: 0,
            qe_vendor_id: dcap_qvl::INTEL_QE_VENDOR_ID,
            user_data: [0; 20],
        };
        let report = TDReport10 { report_data: report_data.0, ..self.report };
        let auth_data = AuthData::V4(AuthDataV4 {
            ecdsa_signature: self.attestation_key.sign_raw(&(header, report).encode()),
            ecdsa_attestation_key: self.attestation_key.coordinates(),
            certification_data: CertificationData {
                cert_type: QE_REPORT_CERTIFICATION,
                body: Data::new(Vec::new()),
            },
            qe_report_data: self.certification.clone(),
        });
        let quote = Quote { header, report: Report::TD10(report), auth_data }.encode();
        Evidence { quote, event_log: self.event_log.clone(), ..Evidence::default() }
    }
}

impl Quoter for Emulator {
    fn quote(&self, report_data: ReportData) -> BoxFuture<'_, Result<Evidence, QuoteError>> {
        Box::pin(async move { Ok(self.evidence(&report_data)) })
    }
}

pub(crate) fn root_and_collateral(team: &TeamId) -> (Vec<u8>, Vec<Document>) {
    let pki = Pki::of(team);
    (pki.root_der(), Document::from_bundle(pki.collateral(&Edition::default())))
}

/// The registers of the emulated image with this label.
pub(crate) fn measure(role: CvmRole, image: &Name) -> BootRegisters {
    let [mrtd, rtmr0, rtmr1, rtmr2] = ["mrtd", "rtmr0", "rtmr1", "rtmr2"].map(|register| {
        Register48(Sha384::digest(format!("umbra/1/emulated/{register}/{role}/{image}")).into())
    });
    BootRegisters { mrtd, rtmr0, rtmr1, rtmr2 }
}

/// The quoting enclave's own report, which vouches for its attestation key.
fn qe_report(attestation_key: &Key) -> [u8; 384] {
    let mut report_data = [0; 64];
    let digest =
        Sha256::new().chain_update(attestation_key.coordinates()).chain_update(QE_AUTHENTICATION);
    report_data[..32].copy_from_slice(&digest.finalize());
    let report = EnclaveReport {
        cpu_svn: [0; 16],
        misc_select: 0,
        reserved1: [0; 28],
        attributes: [0; 16],
        mr_enclave: [0; 32],
        reserved2: [0; 32],
        mr_signer: [0; 32],
        reserved3: [0; 96],
        isv_prod_id: pki::QE_PRODUCT,
        isv_svn: 0,
        reserved4: [0; 60],
        report_data,
    };
    report.encode().try_into().expect("an enclave's report is 384 bytes")
}

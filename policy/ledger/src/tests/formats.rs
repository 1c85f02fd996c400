//! Records, seals, tickets and audit entries as version 1 wrote them, which every version must read.

#[path = "../../../../tests/fixtures/golden.rs"]
mod golden;

use golden::Golden;
use umbra_rules::{
    Actions, GithubScope, Grant, ProfileFile, Reason, RefUpdate, RuleRef, Scheme, SecretValue,
};

use super::*;
use crate::audit::{
    Chain, ChainContinuation, ChainTip, Decision, EndedCvm, Entry, Event, Outcome, RetiredRecord,
    Segment,
};

const TEAM: TeamId = TeamId([0xaa; 32]);
const ID: Hash = Hash([0xbb; 32]);
const MEMBER: MemberId = MemberId::of(ID);
const PROFILE: ProfileId = ProfileId::of(ID);
const CVM: CvmId = CvmId::of(ID);
const TIME: Time = 1_800_000_000_000;
const ADDRESS: &str = "/ip4/192.0.2.7/tcp/4001";

#[test]
fn every_record_seal_ticket_and_audit_entry_of_version_1_reads_and_is_written_alike() {
    let mut golden = Golden::of(concat!(
        include_str!("../../../../tests/fixtures/1/ledger.txt"),
        include_str!("../../../../tests/fixtures/2/ledger.txt")
    ));
    let acts = seals(&mut golden);
    records(&mut golden, acts);
    values(&mut golden);
    cosigned_recovery(&mut golden);
    attestation_of_version_2(&mut golden);
    places_and_escrow(&mut golden);
    fields_of_version_2(&mut golden);
    tickets(&mut golden);
    audit(&mut golden);
    golden.finish();
}

fn items() -> Vec<Item> {
    let file = ProfileFile::parse(include_bytes!("../../../../tests/fixtures/1/profile.toml"));
    file.unwrap().items.into_values().collect()
}

pub(super) fn binding() -> Binding {
    let ca = |item| if let Item::PrivateHost(host) = item { host.ca } else { None };
    Binding {
        github: None,
        tokens: None,
        name: named("token"),
        profile: Some(PROFILE),
        hosts: [named("*.example.test")].into(),
        headers: [named("authorization")].into(),
        ca: items().into_iter().find_map(ca),
        environment: [(named("API_TOKEN"), "placeholder".into())].into(),
        paths: [].into(),
    }
}

fn evidence() -> Evidence {
    Evidence { quote: b"quote".into(), event_log: b"log".into(), ..Evidence::default() }
}

fn disk_key() -> DiskKey {
    DiskKey::from_bytes(&[4; 32]).unwrap()
}

fn launch(placement: Option<Placement>, disk_keys: Vec<SealedDiskKey>) -> Launch {
    Launch {
        name: named("dev"),
        role: CvmRole::Dev,
        image: named("umbra"),
        provider: named("host"),
        size: Size { cpus: Some(2), memory: Some(4 << 30), disk: Some(40 << 30) },
        profiles: [PROFILE].into(),
        ticket: disk_key().boot_key().public(),
        expires: Some(TIME),
        placement,
        disk_keys,
    }
}

/// Checks the seals, and returns the acts that hold them, since a new seal has other bytes.
fn seals(golden: &mut Golden) -> Vec<Act> {
    let opening = OpeningKey::from_seed(&[3; 32]);
    let disk = disk_key();
    let holder = key(0, 0);
    let sealing = opening.public();
    let node = key(1, 0).public();
    golden.check("disk/boot-key", &disk.boot_key().public());
    golden.check("disk/derived-key", &Hash(*disk.derive("purpose", &TEAM, &CVM)));

    let evidence = evidence().into();
    let gateway = EnrolledNode { key: node, sealing: Some(sealing), evidence, addresses: vec![] };
    let value = SecretValue::new("hunter2".into()).unwrap();
    let binding = binding();
    let seal = golden.kept("seal/secret", &gateway.seal(&TEAM, &MEMBER, &binding, &value).unwrap());
    let seals = vec![seal.clone()];
    let secret =
        Secret { record: ID, time: TIME, setter: MEMBER, binding, seals, images: [].into() };
    assert_eq!(opening.open(&TEAM, &secret), Ok(value));

    let address = ADDRESS.into();
    let host = Host { id: ID, name: named("build"), address, key: node, sealing, removed: false };
    let placement = golden.kept("seal/boot-key", &host.place(&TEAM, &ticket()).unwrap());
    assert_eq!(opening.open_boot_key(&TEAM, &placement).unwrap().public(), ticket().public());

    let stored = golden.kept("seal/kept-disk-key", &disk.seal_for(&TEAM, holder.public()).unwrap());
    let launch = launch(None, Vec::new());
    let record = signed(&holder, &launch.clone().into());
    let Launch { name, role, image, provider, size, ticket, expires, placement: none, .. } = launch;
    let id = CvmId::of(record.hash());
    let (profiles, shared_with, allowances, nodes) = Default::default();
    #[rustfmt::skip]
    let cvm = Cvm {
        id, name, role, owner: MEMBER, launched: TIME, image, provider, placement: none, size, ticket, expires,
        disk_keys: vec![stored.clone()], retained: None, is_attended: false, revision: record.hash(), power: Power::Running, termination: None, suspended: false,
        profiles, shared_with, allowances, nodes,
    };
    assert_eq!(cvm.disk_key(&TEAM, &holder).unwrap().expose(), disk.expose());

    let release = disk.release(&cvm, record.raw().clone(), &sealing).unwrap();
    let (released, is_first) =
        golden.kept("seal/released-disk-key", &release).open(&opening, &id).unwrap();
    assert!(released.expose() == disk.expose() && is_first);
    acts(seal, placement, stored)
}

fn signed(key: &SigningKey, act: &Act) -> Record {
    Record::sign(key, Some(TEAM), vec![TEAM.record()], TIME, act).unwrap()
}

fn records(golden: &mut Golden, acts: Vec<Act>) {
    let mut kinds = Vec::new();
    let mut team = None;
    for act in acts {
        let parents = Vec::from_iter(team.map(TeamId::record));
        let signed = Record::sign(&key(0, 0), team, parents, TIME, &act).unwrap();
        let stored = golden.kept(&format!("record/{}", signed.kind()), signed.raw());
        let stored = Record::verify(stored).unwrap();
        assert_eq!((stored.act(), stored.raw()), (&act, signed.raw()));
        // Each later header holds the first record's hash, and so fixes how hashes are made.
        team.get_or_insert(stored.team());
        kinds.push((stored.kind().to_owned(), stored.is_public()));
    }
    assert_eq!(Vec::from_iter(kinds.iter().map(|(kind, _)| kind)), Act::KINDS);
    for (kind, is_public) in kinds {
        golden.check(&format!("is-public/{kind}"), &is_public);
    }
}

/// Records of kinds that version 1 knows, with fields that it does not.
fn fields_of_version_2(golden: &mut Golden) {
    let file = ProfileFile::parse(include_bytes!("../../../../tests/fixtures/2/profile.toml"));
    let edits = file.unwrap().items.into_values().map(Edit::put).collect();
    let paths = [(named("*.example.test"), [named("/api")].into())].into();
    let binding = Binding { paths, ..binding() };
    let file = ProfileFile::parse(include_bytes!("../../../../tests/fixtures/2/restrictions.toml"));
    let restrictions = file.unwrap().items.into_values().map(Edit::put).collect();
    let grant = Grant {
        id: Some(7),
        push_branches: [named("umbra/{member}/*")].into(),
        holds_pushes: true,
    };
    let scope = GithubScope {
        host: named("github.com"),
        repositories: [(named("acme/shop"), grant)].into(),
    };
    let token = Binding { github: Some(scope), ..self::binding() };
    let acts: [Act; 4] = [
        EditProfile { profile: PROFILE, edits }.into(),
        SetSecret { binding, seals: Vec::new(), images: [].into() }.into(),
        EditProfile { profile: PROFILE, edits: restrictions }.into(),
        SetSecret { binding: token, seals: Vec::new(), images: [].into() }.into(),
    ];
    let names =
        ["profile.edit/2", "secret.set/2", "profile.edit/2/restrictions", "secret.set/2/github"];
    for (act, name) in acts.into_iter().zip(names) {
        assert!(act.is_critical());
        let signed = signed(&key(0, 0), &act);
        let stored = Record::verify(golden.kept(&format!("record/{name}"), signed.raw())).unwrap();
        assert_eq!((stored.act(), stored.raw()), (&act, signed.raw()));
    }
}

/// One of each kind, in the order of their declaration.
#[rustfmt::skip]
fn acts(seal: Seal, placement: Placement, disk_key: SealedDiskKey) -> Vec<Act> {
    let effect = Effect { is_inert: true, is_late: true, only_narrows: true, narrowing: [0].into(), replaced: [1].into() };
    let public = key(1, 0).public();
    let name = || named("name");
    let ids = || BTreeSet::from([ID]);
    let proof = consent(&ticket(), &TEAM, &public);
    let sealing = SealingKey([5; 32]);
    let size = Size::default();
    let policy = TcbPolicy {
        statuses: [TcbStatus::UpToDate].into(), grace: 60, least_evaluation: 17,
        platforms: Some([Fmspc([6; 6])].into()), interval: 3600,
    };
    let rule = Box::new(Rule::for_host(named("a.test")).into_allow().unwrap());
    vec![
        CreateTeam {
            name: named("acme"), attestation: Attestation::Tdx, founder: named("alice"), device: named("laptop"),
            recovery: public, images: [(name(), Measurements::Emulated)].into(),
        }.into(),
        SetThreshold { threshold: 2 }.into(),
        SetStalenessLimit { limit: Some(86_400) }.into(),
        SetTcbPolicy { policy }.into(),
        SetPccs { url: Some("https://pccs.example.test".into()), ca: None }.into(),
        SetSandbox { recipe: SandboxRecipe::default() }.into(),
        SetIdleStop { after: Some(7200) }.into(),
        SetRetention { seconds: 86_400 }.into(),
        ShortenRetention { seconds: 86_400 }.into(),
        SetLogBudget { hourly: 1000 }.into(),
        SetSignOn { setting: SignOnSetting::Issuer(None) }.into(),
        Recover {
            device: public, proof, device_name: named("laptop"), name: name(),
            keep: [MEMBER].into(), remove: [MemberId(TEAM.0)].into(), uphold: [].into(), cosignatures: vec![],
        }.into(),
        SetQuota { member: Some(MEMBER), cvms: 3 }.into(),
        Invite { name: name(), role: Role::Developer, ticket: public, expires: TIME }.into(),
        AddBot { name: name(), device: public, proof }.into(),
        SetRole { member: MEMBER, role: Role::Admin }.into(),
        RemoveMember { member: MEMBER }.into(),
        InviteDevice { ticket: public, expires: TIME }.into(),
        Join { invite: ID, device: name(), proof }.into(),
        Login { token: IdToken { text: "a.b.c".into(), salt: ID }, key: "{}".into(), device: name() }.into(),
        Choose { join: ID }.into(),
        RemoveDevice { device: ID }.into(),
        Approve { proposal: ID }.into(),
        Reject { proposal: ID }.into(),
        TrustImage { image: name(), measurements: Measurements::Emulated }.into(),
        DistrustImage { image: name() }.into(),
        CreateProfile { name: name(), edits: items().into_iter().map(Edit::put).collect() }.into(),
        EditProfile { profile: PROFILE, edits: items().iter().map(|it| Edit::Remove(it.key())).collect() }.into(),
        DeleteProfile { profile: PROFILE }.into(),
        SetAccess { profile: PROFILE, member: None, allowed: true }.into(),
        SetSecret { binding: binding(), seals: vec![seal.clone()], images: ids() }.into(),
        Accept { images: ids() }.into(),
        Reseal { seals: vec![(ID, seal)] }.into(),
        RemoveSecret { name: named("token"), profile: Some(PROFILE) }.into(),
        AddHost { name: name(), address: ADDRESS.into(), key: public, sealing }.into(),
        RemoveHost { host: ID }.into(),
        SetDefaultHost { host: Some(ID) }.into(),
        launch(Some(placement), vec![disk_key.clone()]).into(),
        AddKeyHolders { cvm: CVM, disk_keys: vec![disk_key] }.into(),
        Idle { enrolment: ID }.into(),
        Update { cvm: CVM, image: name(), size }.into(),
        SetPower { cvm: CVM, power: Power::Stopped }.into(),
        Enrol { cvm: CVM, sealing: Some(sealing), evidence: evidence().into(), proof }.into(),
        Announce { cvm: CVM, addresses: vec![ADDRESS.into()] }.into(),
        Attach { cvm: CVM, profiles: [PROFILE].into(), attached: true }.into(),
        AllowCvm { cvm: CVM, rule, until: TIME }.into(),
        Share { cvm: CVM, member: MEMBER, shared: true }.into(),
        Retain { cvm: CVM, holds: Retained::Work, expires: TIME }.into(),
        SetRecoveryKey { key: public, proof, is_for_safe: true }.into(),
        RevokeInvite { invite: ID }.into(),
        Witness { join: ID, sponsor: TEAM.record() }.into(),
        Attend { cvm: CVM }.into(),
        Checkpoint { kept: vec![Kept { record: ID, parents: [0].into(), depth: 9, effect }], covered: [(public, TIME)].into() }.into(),
    ]
}

/// The enums in records' bodies, of which one record shows only one variant.
#[rustfmt::skip]
fn values(golden: &mut Golden) {
    use TcbStatus::*;
    let [mrtd, rtmr0, rtmr1, rtmr2] = [1, 2, 3, 4].map(|byte| Register48([byte; 48]));
    let boots = vec![BootRegisters { mrtd, rtmr0, rtmr1, rtmr2 }];
    golden.each("measurements", &[
        Measurements::Emulated,
        Measurements::Registers([(CvmRole::Dev, boots.clone())].into()),
        Measurements::Dstack { os: boots, compose: [(CvmRole::Gateway, "{}".into())].into(), key_provider: "kms".into() },
        Measurements::Platforms { roles: [].into(), platforms: [].into() },
    ]);
    golden.each("tcb-status", &[
        UpToDate, SwHardeningNeeded, ConfigurationNeeded, ConfigurationAndSwHardeningNeeded,
        TdRelaunchAdvised, TdRelaunchAdvisedConfigurationNeeded, OutOfDate, OutOfDateConfigurationNeeded,
    ]);
    golden.each("retained", &[Retained::Work, Retained::IgnoredFiles]);
    golden.each("recipe", &[SandboxRecipe::Packages(["jq".into()].into()), SandboxRecipe::Oci("oci:dev".into())]);
    let accounts = ["*", "@example.test", "bob@example.test", "group:eng"].map(named::<Accounts>);
    golden.each("accounts", &accounts);
    golden.each("sign-on", &[
        SignOnSetting::Issuer(Some(Issuer { url: "https://id.example.test".into(), keys: ["{}".into()].into() })),
        SignOnSetting::Client("umbra".into()), SignOnSetting::Allowed(accounts.into()), SignOnSetting::Lifetime(60),
    ]);
    golden.check("login/nonce", &IdToken::nonce(&TEAM, &key(1, 0).public(), &ID));
    golden.each("attestation", &[Attestation::Tdx, Attestation::Emulated]);
    golden.each("role", &[Role::Auditor, Role::Developer, Role::Admin]);
    golden.each("cvm-role", &[CvmRole::Dev, CvmRole::Gateway]);
    golden.each("power", &[Power::Terminated, Power::Stopped, Power::Running]);
    golden.each("edit", &[Edit::put(Item::Required), Edit::Remove(Key::Required)]);
    golden.each("item", &items());
    golden.each("key", &Vec::from_iter(items().iter().map(Item::key)));
}

fn cosigned_recovery(golden: &mut Golden) {
    let mut recover = recovery(&TEAM, &key(1, 0), &ticket());
    recover.cosign(&TEAM, &key(2, 0));
    golden.check("record/team.recover/2", signed(&ticket(), &recover.into()).raw());
}

fn attestation_of_version_2(golden: &mut Golden) {
    let [mrtd, rtmr0, rtmr1, rtmr2] = [1, 2, 3, 4].map(|byte| Register48([byte; 48]));
    let roles = [(CvmRole::Dev, vec![ImageRegisters { rtmr1, rtmr2 }])].into();
    let platforms =
        [Platform::Exact { mrtd, rtmr0 }, Platform::Google { mrtd, svn: 2, inputs: rtmr0 }];
    let trust = TrustImage {
        image: named("umbra"),
        measurements: Measurements::of(roles, platforms.into()),
    };
    golden.check("record/image.trust/2", signed(&ticket(), &trust.into()).raw());
    let pccs = SetPccs { url: Some("https://a.test".into()), ca: binding().ca };
    golden.check("record/team.pccs/2", signed(&ticket(), &pccs.into()).raw());
    let firmware_log = b"log".into();
    let endorsement = b"endorsement".into();
    golden.check(
        "evidence/2",
        &Evidence { firmware_log, endorsement, compose: "{}".into(), ..evidence() },
    );
}

fn places_and_escrow(golden: &mut Golden) {
    let places = [Place::Host(ID), Place::Device(MEMBER), Place::Node(key(1, 0).public())];
    golden.check("place/fingerprints", &places.map(|it| it.fingerprint()));

    let (history, _, cvm) = super::secrets::with_a_secret();
    let team = history.team();
    let gateway = &team.cvms[&cvm];
    golden.check("place/image", &team.accepted_with(gateway)[0]);
    let secret = Secret { record: ID, ..team.secrets[0].clone() };
    let value = SecretValue::new("hunter2".into()).unwrap();
    let escrow = Escrow::new(&team, gateway.node().unwrap(), &secret, &value).unwrap();
    let escrow = golden.kept("escrow", &escrow);
    let device = key(1, 0);
    let opening = OpeningKey::from_seed(&[3; 32]);
    let released = escrow.key_for(&device.public()).unwrap().release(&device, &opening.public());
    let released = golden.kept("escrow/released", &released.unwrap());
    assert_eq!(escrow.open(&team, &secret, &released, &opening), Some(value));
}

fn tickets(golden: &mut Golden) {
    let role = CvmRole::Gateway;
    let image = named("umbra");
    let attestation = Attestation::Tdx;
    let pccs = Some("https://a.test".into());
    let purposes = [
        Purpose::Join(ID),
        Purpose::Boot { cvm: CVM, role, image, attestation, pccs, pccs_ca: None },
        Purpose::Host { id: ID, address: ADDRESS.into() },
        Purpose::Bot,
        Purpose::Recovery,
    ];
    golden.each("purpose", &purposes);
    let issuer = "https://id.example.test".into();
    let client = "umbra".into();
    let peers = || vec![ADDRESS.into()];
    let link =
        TeamLink { team: TEAM, issuer, client, groups: true, peers: peers(), side: vec![ID] };
    assert_eq!(golden.kept("team-link", &link.to_string()).parse(), Ok(link));
    for (number, purpose) in purposes.into_iter().enumerate() {
        let made = Ticket { team: TEAM, purpose, key: ticket(), peers: peers(), side: vec![ID] };
        let text = golden.kept(&format!("ticket/{number}"), &*made.encode());
        assert_eq!([&text, &text], [&*made.encode(), &*text.parse::<Ticket>().unwrap().encode()]);
        let later = text.replacen("umbra1", "umbra2", 1);
        assert_eq!(later.parse::<Ticket>().unwrap_err(), TicketError::Newer);
    }
}

#[rustfmt::skip]
fn audit(golden: &mut Golden) {
    use Reason::*;
    golden.check("reasons", &[
        BlockedDestination, DestinationNotAllowed, AmbiguousRequest, PrivateAddress, BodyAssertionFailed,
        SecretDetected, BodyUnscannable, InjectionUnfulfilled, InjectionConflict, PolicyStale,
    ]);
    let rule = RuleRef::new(&named("work"), &named("post"));
    let plain = Decision {
        time: TIME, method: "GET".into(), scheme: Scheme::Http, host: "a.test".into(), port: 80, path: "/".into(),
        rule: None, refused: None, secrets: vec![], attributes: vec![], actions: Default::default(), heads: Vec::new(), verdict: None,
    };
    golden.check("reasons/2", &[ActionNotAllowed, NotApproved]);
    let update = RefUpdate { name: "refs/heads/a".into(), old: "0".repeat(40), new: "1".repeat(40) };
    let actions = Actions { refs: vec![update], tools: vec!["a".into()], mutations: vec!["b".into()] };
    let held = crate::HeldRequest { nonce: ID, cvm: CVM, time: TIME, expires: TIME, request: "GET /".into(), actions: actions.clone() };
    let verdict = Some(crate::Verdict::sign(&key(0, 0), &TEAM, &CVM, held.id(), true));
    golden.check("entry/decision/reviewed", &Decision { actions, heads: vec![ID], verdict, ..plain.clone() });
    let full = Decision {
        rule: Some(rule.clone()), refused: Some(BlockedDestination), secrets: vec![named("token")],
        attributes: vec![(named("user"), "alice".into())], ..plain.clone()
    };
    let entries = [
        Entry::Decision(Box::new(plain)),
        Entry::Decision(Box::new(full)),
        Entry::Outcome(Outcome::default()),
        Entry::Outcome(Outcome {
            of: 1, status: Some(200), bytes_out: 2, bytes_in: 3,
            cut: Some((SecretDetected, Some(rule.clone()))), noted: vec![rule],
        }),
        Entry::Event(Box::new(Event {
            time: TIME, actor: "alice".into(), action: "session.open".into(), target: "alice/dev".into(),
            detail: "detail".into(), concerns: vec![MEMBER],
        })),
    ];
    let record = signed(&key(0, 0), &DeleteProfile { profile: PROFILE }.into());
    let history = [
        Entry::Record(Box::new(RetiredRecord { raw: record.raw().clone(), status: RecordStatus::Passed, profile: Some(PROFILE) })),
        Entry::Cvm(Box::new(EndedCvm {
            id: CVM, name: named("dev"), role: CvmRole::Dev, owner: MEMBER, image: named("umbra"), provider: named("local"),
            ticket: ticket().public(), node: Some(key(1, 0).public()), launched: TIME,
        })),
    ];
    golden.each("entry", &[&entries[..], &history].concat());

    let events = Chain { node: key(1, 0).public(), boot: 7, subject: None, salvage: None };
    let salvaged = Chain { subject: Some(CVM), salvage: Some(ChainContinuation { boot: 8, first: 9 }), ..events };
    let first = Segment::sign(&key(1, 0), &TEAM, salvaged, ChainTip::default(), TIME, &entries[..1]);
    let second = Segment::sign(&key(1, 0), &TEAM, salvaged, first.heading.tip(&TEAM, &salvaged), TIME, &entries[1..]);
    let packed = golden.kept("segment/packed", &Segment::pack(vec![first, second]).unwrap());
    assert!(packed.extends(&TEAM, ChainTip::default(), 0).is_ok() && packed.entries().unwrap() == entries);
    for (name, chain) in [("events", events), ("salvaged", salvaged)] {
        let mut tip = ChainTip::default();
        for position in ["first", "second", "checkpoint"] {
            let mut signed = Segment::sign(&key(1, 0), &TEAM, chain, tip, TIME, &entries);
            signed.entries.take_if(|_| position == "checkpoint");
            let stored = golden.kept(&format!("segment/{name}/{position}"), &signed);
            tip = stored.extends(&TEAM, tip, TIME).unwrap();
            assert!(stored == signed && (position == "checkpoint" || stored.entries().unwrap() == entries));
        }
    }
}

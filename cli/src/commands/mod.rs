//! The commands, in a folder for each topic.

mod attestation;
mod config;
mod fleet;
mod monitor;
mod policy;
mod sandbox;
mod task;
pub(crate) mod team;

use std::path::PathBuf;

use anyhow::Result;
use attestation::{attest, collateral};
use fleet::{cvm, down, host, image, provider, up};
use monitor::{audit, doctor, metrics, status, top, traffic};
use policy::{connect, profile, request, secret};
use sandbox::{agent, cp, editor, run, session, ssh, tunnel, undo};
pub(crate) use team::recovery::warning as recovery_warning;
use team::{auth, charter, invite, join, member, proposal, sync};

use crate::context::Context;
use crate::{help, output};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    Up(up::Up),
    Down(down::Down),
    /// Show the team, your role, and what needs attention
    Status,
    /// Find what is wrong, and say how to fix it
    Doctor,
    /// Watch the mesh, sessions and traffic live, and propose or approve with one key
    Top,
    Run(run::Run),
    Ssh(ssh::Ssh),
    /// Start Claude Code with approvals off, in a checkout as a task. Ctrl-\ detaches, and it goes on
    Claude(agent::Named<connect::Claude>),
    /// Start Codex with approvals off, in a checkout as a task. Ctrl-\ detaches, and it goes on
    Codex(agent::Named<connect::Codex>),
    Agent(agent::Any),
    /// Let a command work on a copy of your checkout, and review and pull its branch
    #[command(subcommand)]
    Task(task::Command),
    Code(editor::Code),
    /// Open Cursor on a sandbox, through Remote-SSH
    Cursor(editor::Editor),
    Connect(Box<connect::Connect>),
    /// Let sandboxes work with GitHub
    #[command(subcommand)]
    Github(connect::Github),
    /// List the sessions in your sandboxes
    Ps(session::Which),
    /// Return to a session. Ctrl-\ detaches again
    Attach(session::Named),
    /// End a session and its programs
    Kill(session::Named),
    Cp(cp::Cp),
    Undo(undo::Undo),
    Tunnel(tunnel::Tunnel),
    SshConfig(ssh::Config),
    /// Launch, list and change CVMs
    #[command(subcommand)]
    Cvm(cvm::Command),
    /// Set the rules for what sandboxes may reach
    #[command(subcommand)]
    Profile(profile::Command),
    /// Answer what sandboxes ask for: held requests, and requests for access
    #[command(subcommand)]
    Request(request::Command),
    /// Set credentials that sandboxes use and never see
    #[command(subcommand)]
    Secret(secret::Command),
    TrafficLogs(traffic::TrafficLogs),
    /// See what the team has signed, and check its logs
    #[command(subcommand)]
    Audit(audit::Command),
    Metrics(metrics::Metrics),
    Init(join::Init),
    Invite(invite::Invite),
    Join(join::Join),
    /// Join or renew through the team's single sign-on
    #[command(subcommand)]
    Auth(auth::Command),
    /// List, change and remove members
    #[command(subcommand)]
    Member(member::MemberCommand),
    /// List and remove devices
    #[command(subcommand)]
    Device(member::DeviceCommand),
    /// Choose a team, and change its charter
    #[command(subcommand)]
    Team(charter::Command),
    /// Limit how many dev CVMs members have
    #[command(subcommand)]
    Quota(member::QuotaCommand),
    /// Review changes that lack signatures
    #[command(subcommand)]
    Proposal(proposal::Command),
    Sync(sync::Sync),
    /// Build images, and choose which ones the team trusts
    #[command(subcommand)]
    Image(image::Command),
    /// Verify a TDX quote, or check this machine's own
    #[command(subcommand)]
    Attest(attest::Command),
    /// List and renew the documents from Intel by which quotes are verified
    #[command(subcommand)]
    Collateral(collateral::Command),
    /// Put CVMs on a shared server
    #[command(subcommand)]
    Host(host::Command),
    /// Set up clouds and QEMU, and see what is running there
    #[command(subcommand)]
    Provider(provider::Command),
    /// Run a node
    #[cfg(all(target_os = "linux", not(portable)))]
    #[command(subcommand)]
    Node(fleet::node::Command),
    Config(config::Config),
    /// Print a shell's completion script, which also completes the names of CVMs and profiles
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the manual pages
    Man {
        /// Into this folder
        folder: PathBuf,
    },
    #[command(hide = true)]
    SshProxy(ssh::Proxy),
}

impl Command {
    pub(crate) fn runs_remote_command(&self) -> bool {
        match self {
            Self::Claude(agent) => agent.connect.is_none(),
            Self::Codex(agent) => agent.connect.is_none(),
            Self::Agent(agent) => agent.list.is_none(),
            Self::Task(command) => command.runs_remote_command(),
            Self::Run(_) | Self::Ssh(_) | Self::Attach(_) | Self::SshProxy(_) => true,
            Self::Code(_) | Self::Cursor(_) => true,
            _ => false,
        }
    }

    pub(crate) fn is_ssh_proxy(&self) -> bool {
        matches!(self, Self::SshProxy(_))
    }

    pub(crate) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Up(command) => command.run(context).await,
            Self::Down(command) => command.run(context).await,
            Self::Status => status::run(context).await,
            Self::Doctor => doctor::run(context).await,
            Self::Attest(command) => command.run(context).await,
            Self::Collateral(command) => command.run(context).await,
            Self::Ssh(command) => command.run(context).await,
            Self::Run(command) => command.run(context).await,
            Self::Claude(command) => command.run(context).await,
            Self::Codex(command) => command.run(context).await,
            Self::Agent(command) => command.run(context).await,
            Self::Task(command) => command.run(context).await,
            Self::Code(command) => command.run(context).await,
            Self::Cursor(command) => command.run(context, "cursor").await,
            Self::Connect(command) => command.run(context).await,
            Self::Github(command) => command.run(context).await,
            Self::Ps(which) => session::ps(context, which).await,
            Self::Attach(named) => session::attach(context, named).await,
            Self::Kill(named) => session::kill(context, named).await,
            Self::Cp(command) => command.run(context).await,
            Self::Undo(command) => command.run(context),
            Self::Tunnel(command) => command.run(context).await,
            Self::SshConfig(command) => command.run(context).await,
            Self::Cvm(command) => command.run(context).await,
            Self::Profile(command) => command.run(context).await,
            Self::Secret(command) => command.run(context).await,
            Self::TrafficLogs(command) => command.run(context).await,
            Self::Audit(command) => command.run(context).await,
            Self::Init(command) => command.run(context).await,
            Self::Invite(command) => command.run(context).await,
            Self::Join(command) => command.run(context).await,
            Self::Member(command) => command.run(context).await,
            Self::Device(command) => command.run(context).await,
            Self::Team(command) => command.run(context).await,
            Self::Quota(command) => command.run(context).await,
            Self::Proposal(command) => command.run(context).await,
            Self::Sync(command) => command.run(context).await,
            Self::Image(command) => command.run(context).await,
            Self::Host(command) => command.run(context).await,
            Self::Provider(command) => command.run(context).await,
            #[cfg(all(target_os = "linux", not(portable)))]
            Self::Node(command) => command.run(context).await,
            Self::SshProxy(command) => command.run(context).await,
            Self::Top => top::run(context).await,
            Self::Request(command) => command.run(context).await,
            Self::Metrics(command) => command.run(context).await,
            Self::Auth(command) => command.run(context).await,
            Self::Config(command) => command.run(context).await,
            Self::Completions { shell } => help::complete::script(shell).map(output::say),
            Self::Man { folder } => help::write_manual(&folder),
        }
    }
}

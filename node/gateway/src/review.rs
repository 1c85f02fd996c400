//! Reading what a request would do, and checking that against the policy's restrictions and the scope
//! of a GitHub token. The body is only read: the origin gets the same bytes.

use http::header::{self, HeaderMap};
use umbra_rules::{
    GithubOperation, GithubScope, Invalid, Lookup, MAX_BUFFERED_BODY, MAX_MCP_BODY, McpMessages,
    Name, Push, Refusal, Restrictions, RuleRef, Target, graphql_mutations,
};

use crate::canonical::{self, Protocol, tokens};
use crate::failure::Failure;
use crate::inspect;
use crate::request::{Dialect, SandboxRequest};
use crate::resources::Resources;

const FORM: &str = "application/x-www-form-urlencoded";

/// What is still to be done before a request that has passed its review is forwarded.
#[derive(Default)]
pub(crate) struct Conditions<'a> {
    /// Set if the sandbox's owner must approve.
    pub(crate) hold: Option<Hold>,
    /// The objects that each GitHub server must vouch for.
    pub(crate) lookups: Vec<(&'a GithubScope, Lookup)>,
}

/// Why a request is held.
#[derive(Debug, Clone)]
pub enum Hold {
    /// This rule has `ask = true`.
    Rule(RuleRef),
    /// It is a push with a GitHub token whose pushes are held.
    Token,
}

/// What one request must pass.
pub(crate) struct Review<'a> {
    pub(crate) restrictions: &'a Restrictions,
    /// The scope of each GitHub token that the request would carry, with the sandbox's owner.
    pub(crate) scopes: Vec<(&'a GithubScope, &'a Name)>,
    pub(crate) resources: &'a Resources,
}

impl<'a> Review<'a> {
    /// Whether there is anything to check or to log. Every push is read, for its refs.
    pub(crate) fn is_needed(&self, target: &Target) -> bool {
        !self.restrictions.is_empty()
            || !self.scopes.is_empty()
            || target
                .request
                .as_ref()
                .is_some_and(|(_, path)| path.as_str().ends_with("/git-receive-pack"))
    }

    /// Checks `request`, and notes in it what it would do.
    pub(crate) async fn check(
        self,
        request: &mut SandboxRequest,
    ) -> Result<Conditions<'a>, Failure> {
        let target = request.target.clone();
        let mut conditions = Conditions::default();
        let push = if is_push(request) { self.read_push(request).await? } else { None };
        for (scope, member) in &self.scopes {
            let lookup = match scope.operation(&target) {
                Some(GithubOperation::Read) => continue,
                Some(GithubOperation::Push(grant)) => {
                    grant.check_push(member, &request.actions.refs)?;
                    conditions.hold = grant.holds_pushes.then_some(Hold::Token);
                    continue;
                }
                Some(GithubOperation::Graphql) => {
                    let body = self.read_for_github(request).await?;
                    let check = async { scope.check_graphql(&body, &mut request.actions) };
                    self.resources.run_scan(check).await?
                }
                Some(GithubOperation::Write(write)) => {
                    let body = self.read_for_github(request).await?;
                    self.resources.run_scan(async { write.check(member, &body) }).await?
                }
                Some(GithubOperation::Forbidden) | None => {
                    return Err(GithubOperation::refusal().into());
                }
            };
            conditions.lookups.extend((!lookup.is_empty()).then_some((*scope, lookup)));
        }
        if let Some(rule) = self.restrictions.on_tools() {
            self.check_tools(rule, request).await?;
        }
        if let Some(rule) = self.restrictions.asker(!request.actions.tools.is_empty()) {
            conditions.hold = Some(Hold::Rule(rule.clone()));
            self.describe(request).await?;
        }
        if conditions.hold.is_some() && push.is_some_and(|push| push.updates.is_empty()) {
            return Err(Failure::PushProbe);
        }
        Ok(conditions)
    }

    /// Reads and checks a push's commands. Under no restriction, a push that cannot be read passes.
    async fn read_push(&self, request: &mut SandboxRequest) -> Result<Option<Push>, Failure> {
        let push = match request.upload.peek_push(self.resources, &request.head).await? {
            Ok(push) => push,
            Err(why) => {
                return match self.restrictions.on_pushes().or(self.restrictions.asker(false)) {
                    Some(rule) => Err(Refusal::unreadable(rule, &why).into()),
                    None if self.scopes.is_empty() => Ok(None),
                    None => Err(Refusal::from(why).into()),
                };
            }
        };
        request.actions.refs.clone_from(&push.updates);
        request.dialect = Dialect::Git(push.clone());
        self.restrictions.check_push(&push)?;
        Ok(Some(push))
    }

    async fn check_tools(
        &self,
        rule: &RuleRef,
        request: &mut SandboxRequest,
    ) -> Result<(), Failure> {
        let unreadable = |why| Refusal::unreadable(rule, &why);
        if canonical::protocol(&request.target, &request.head) == Protocol::WebSocket {
            return Err(unreadable(Invalid("it opens a WebSocket".into())).into());
        }
        let body = request.upload.peek_whole(self.resources, &request.head, MAX_MCP_BODY).await?;
        let body = body.map_err(unreadable)?;
        // With no body, a request opens the stream of events or ends the session.
        if body.is_empty() {
            return Ok(());
        }
        inspect::require_json(&request.head.headers).map_err(unreadable)?;
        let messages = self.resources.run_scan(async { McpMessages::parse(&body) }).await;
        let messages = messages.map_err(unreadable)?;
        let verdict = self.restrictions.check_tools(&messages);
        request.actions.tools.clone_from(&messages.tools);
        request.dialect = Dialect::JsonRpc(messages);
        Ok(verdict?)
    }

    /// Reads a body for a GitHub token. GitHub takes any body for JSON, and its own examples send it
    /// with curl's default type, that of a form. That passes if it could not also be a form's fields.
    async fn read_for_github(&self, request: &mut SandboxRequest) -> Result<Vec<u8>, Failure> {
        let SandboxRequest { head, upload, .. } = request;
        if head.uri.query().is_some() {
            return Err(Refusal::from(Invalid(
                "it has a query, which could override its body".into(),
            ))
            .into());
        }
        let body = upload.peek_whole(self.resources, head, MAX_BUFFERED_BODY).await?;
        let body = body.map_err(Refusal::from)?;
        let is_form = has_type(&head.headers, FORM);
        if !is_form || body.contains(&b'&') || body.contains(&b';') {
            inspect::require_json(&head.headers).map_err(Refusal::from)?;
        }
        Ok(body)
    }

    /// Finds the tools or mutations of a request that is to be held, if no check has done that.
    async fn describe(&self, request: &mut SandboxRequest) -> Result<(), Failure> {
        let SandboxRequest { head, upload, actions, dialect, .. } = request;
        // curl's default type is that of a form.
        let may_be_json =
            inspect::require_json(&head.headers).is_ok() || has_type(&head.headers, FORM);
        if !actions.is_empty() || !may_be_json {
            return Ok(());
        }
        let Ok(body) = upload.peek_whole(self.resources, head, MAX_MCP_BODY).await? else {
            return Ok(());
        };
        let parse = async {
            if let Ok(messages) = McpMessages::parse(&body) {
                actions.tools.clone_from(&messages.tools);
                *dialect = Dialect::JsonRpc(messages);
            } else if body.len() <= MAX_BUFFERED_BODY {
                actions.mutations = graphql_mutations(&body);
            }
        };
        self.resources.run_scan(parse).await;
        Ok(())
    }
}

/// Whether any server might take the request for a git push.
fn is_push(SandboxRequest { target, head, upload, .. }: &SandboxRequest) -> bool {
    let Some((method, path)) = &target.request else { return false };
    (path.names_receive_pack() || has_type(&head.headers, "application/x-git-receive-pack-request"))
        && (method.as_str() == "POST" || !upload.is_empty())
}

fn has_type(headers: &HeaderMap, media_type: &str) -> bool {
    tokens(headers, &header::CONTENT_TYPE).any(|kind| kind.starts_with(media_type))
}

//! Restrictions: `push_branches`, `mcp_tools` and `ask`.
//!
//! Allows add up, but every restriction that matches a request must hold. So no allow in another
//! profile lifts one, and of two concurrent versions of a rule both apply.

use std::sync::Arc;

use crate::index::HostIndex;
use crate::path::Reading;
use crate::wildcard::check_push;
use crate::{
    Invalid, McpMessages, Name, PathPattern, Push, Reason, Refusal, Rule, RuleRef, Target,
};

#[derive(Debug, PartialEq, Eq)]
struct Restriction {
    source: RuleRef,
    /// The rule, widened to match every scheme, and every spelling of its paths that a server may accept.
    rule: Rule,
}

/// The restrictions of a policy.
#[derive(Debug, Default)]
pub(crate) struct RestrictionIndex(HostIndex<Arc<Restriction>>);

impl RestrictionIndex {
    pub(crate) fn insert(&mut self, profile: &Name, rule: &Rule) {
        let source = RuleRef::new(profile, &rule.id);
        let mut rule = rule.clone();
        // A server may also answer over plain HTTP or on another port, where another rule may allow it.
        rule.scheme = None;
        // Forges ignore the letter case of a repository's name, and the `.git` after it.
        let is_for_git = !rule.push_branches.is_empty();
        let Rule { paths, exact_paths, path_prefixes, path_endings, .. } = &mut rule;
        for patterns in [paths, exact_paths, path_prefixes, path_endings] {
            let lower_case = patterns.iter().map(PathPattern::to_lowercase);
            let spellings =
                lower_case.flat_map(|it| [is_for_git.then(|| it.without_git_suffix()), Some(it)]);
            *patterns = spellings.flatten().collect();
        }
        self.0.insert_for(&rule.clone(), Arc::new(Restriction { source, rule }));
    }

    pub(crate) fn matching(&self, target: &Target, member: Option<&Name>) -> Restrictions {
        if self.0.get(&target.endpoint.host).next().is_none() {
            return Restrictions::default();
        }
        let mut all: Vec<Arc<Restriction>> = Vec::new();
        let lower_case = target.with_path(|path| path.to_lowercase());
        let bare = lower_case.with_path(|path| path.without_git_suffix());
        let matching = |target| {
            self.0.candidates(target).filter(move |it| it.rule.matches(target, Reading::Any))
        };
        all.extend(matching(&lower_case).cloned());
        if bare != lower_case {
            all.extend(matching(&bare).filter(|it| !it.rule.push_branches.is_empty()).cloned());
        }
        Restrictions { all, member: member.cloned() }
    }
}

/// The restrictions that match one request.
#[derive(Debug, Clone, Default)]
pub struct Restrictions {
    all: Vec<Arc<Restriction>>,
    /// The sandbox's owner.
    member: Option<Name>,
}

impl Restrictions {
    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    fn find(&self, has: impl Fn(&Rule) -> bool) -> Option<&RuleRef> {
        self.all.iter().find(|it| has(&it.rule)).map(|it| &it.source)
    }

    /// A rule that has `push_branches`.
    pub fn on_pushes(&self) -> Option<&RuleRef> {
        self.find(|rule| !rule.push_branches.is_empty())
    }

    /// A rule that has `mcp_tools`.
    pub fn on_tools(&self) -> Option<&RuleRef> {
        self.find(|rule| !rule.mcp_tools.is_empty())
    }

    /// A rule that holds the request for a person. One that also has `mcp_tools` holds only calls.
    pub fn asker(&self, calls_a_tool: bool) -> Option<&RuleRef> {
        self.find(|rule| rule.ask && (calls_a_tool || rule.mcp_tools.is_empty()))
    }

    /// Refuses the forms of request that would get around a restriction: a tunnel, which is not
    /// inspected, and git's old way of pushing by WebDAV.
    pub(crate) fn check_target(&self, target: &Target) -> Result<(), Refusal> {
        let (rule, form) = match &target.request {
            None => (self.on_pushes().or(self.on_tools()), "it is a tunnel"),
            Some((method, _))
                if ["PROPFIND", "LOCK", "MKCOL", "MOVE", "COPY"].contains(&method.as_str()) =>
            {
                (self.on_pushes(), "it uses WebDAV")
            }
            Some((method, path))
                if ["PUT", "DELETE"].contains(&method.as_str()) && path.names_a_ref_file() =>
            {
                (self.on_pushes(), "it uses WebDAV")
            }
            Some(_) => return Ok(()),
        };
        rule.map_or(Ok(()), |rule| Err(Refusal::unreadable(rule, &Invalid(form.into()))))
    }

    /// Checks a push against every `push_branches`.
    pub fn check_push(&self, push: &Push) -> Result<(), Refusal> {
        for Restriction { source, rule } in self.all.iter().map(Arc::as_ref) {
            if !rule.push_branches.is_empty() {
                check_push(&rule.push_branches, self.member.as_ref(), &push.updates)
                    .map_err(|why| refusal(source, &why))?;
                if push.may_merge {
                    return Err(refusal(source, "one of its options could merge the branch"));
                }
            }
        }
        Ok(())
    }

    /// Checks MCP messages against every `mcp_tools`.
    pub fn check_tools(&self, messages: &McpMessages) -> Result<(), Refusal> {
        for Restriction { source, rule } in self.all.iter().map(Arc::as_ref) {
            let is_listed = |tool: &String| rule.mcp_tools.iter().any(|it| it.matches(tool));
            let problem = match &messages.other_method {
                _ if rule.mcp_tools.is_empty() => continue,
                Some(_) => "it has a method that neither lists nor calls a tool",
                None if messages.tools.iter().all(is_listed) => continue,
                None => "it calls another tool",
            };
            let listed = Vec::from_iter(rule.mcp_tools.iter().map(|it| it.as_str())).join(", ");
            return Err(refusal(
                source,
                &format!("{problem}, and this sandbox may only call {listed}"),
            ));
        }
        Ok(())
    }

    /// Whether a request that has passed `checked` has passed these too.
    pub(crate) fn are_among(&self, checked: &Self) -> bool {
        self.all.iter().all(|it| checked.all.contains(it))
    }

    pub(crate) fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.all.iter().map(|it| &it.rule)
    }
}

fn refusal(rule: &RuleRef, why: &str) -> Refusal {
    Refusal::by(rule.clone(), Reason::ActionNotAllowed, format!("{why}, by rule {rule}"))
}

//! A reference model of profile edits under a fixed charter, written for clarity and not speed.
//!
//! It shares no code with the fold: no automerge, no indexes and nothing incremental. Each query is
//! computed from sets of ancestors.

use std::collections::BTreeSet;

use super::{ADMINS, RULES, Value};

#[derive(Debug, Clone, Copy)]
pub(super) enum Action {
    Edit(usize, Value),
    Approve(usize),
    Reject(usize),
    /// One of the records that set up the team.
    Other,
}

#[derive(Debug)]
pub(super) struct Event {
    pub(super) person: usize,
    pub(super) action: Action,
    pub(super) past: BTreeSet<usize>,
}

pub(super) struct Model {
    pub(super) threshold: usize,
    pub(super) events: Vec<Event>,
}

impl Model {
    pub(super) fn verdicts(&self) -> [Value; RULES] {
        std::array::from_fn(|rule| {
            let values = self.values(rule, &(0..self.events.len()).collect());
            if values.contains(&Value::Block) {
                Value::Block
            } else if !values.is_empty() && values.iter().all(|value| *value == Value::Allow) {
                Value::Allow
            } else {
                Value::Removed
            }
        })
    }

    /// A rule's values for someone who has seen the `known` events: those of the edits that have
    /// passed, except each edit that a later edit's author saw pass.
    fn values(&self, rule: usize, known: &BTreeSet<usize>) -> Vec<Value> {
        let edits = known.iter().filter_map(|at| match self.events[*at].action {
            Action::Edit(edited, value) if edited == rule && self.has_passed(*at, known) => {
                Some((*at, value))
            }
            _ => None,
        });
        let edits: Vec<(usize, Value)> = edits.collect();
        let replaced =
            |old: usize| edits.iter().any(|(new, _)| self.has_passed(old, &self.events[*new].past));
        edits.iter().filter(|(at, _)| !replaced(*at)).map(|(_, value)| *value).collect()
    }

    fn has_passed(&self, edit: usize, known: &BTreeSet<usize>) -> bool {
        if !known.contains(&edit) {
            return false;
        }
        let signs = |at: &&usize| match self.events[**at].action {
            Action::Approve(of) => {
                of == edit && self.events[**at].past.contains(&edit) && !self.is_closed(edit, **at)
            }
            _ => **at == edit,
        };
        let signers = known.iter().filter(signs).map(|at| self.events[*at].person);
        let admins = signers.filter(|person| *person < ADMINS).collect::<BTreeSet<_>>().len();
        admins >= self.threshold || (admins >= 1 && self.only_narrows(edit))
    }

    fn only_narrows(&self, edit: usize) -> bool {
        match self.events[edit].action {
            Action::Edit(_, Value::Block) => true,
            Action::Edit(rule, Value::Removed) => {
                !self.values(rule, &self.events[edit].past).contains(&Value::Block)
            }
            _ => false,
        }
    }

    /// Whether the author of `at` knew that an admin or the proposer had closed the proposal.
    fn is_closed(&self, edit: usize, at: usize) -> bool {
        self.events[at].past.iter().map(|earlier| &self.events[*earlier]).any(|event| {
            matches!(event.action, Action::Reject(of) if of == edit)
                && (event.person < ADMINS || event.person == self.events[edit].person)
                && event.past.contains(&edit)
                && !self.has_passed(edit, &event.past)
        })
    }
}

//! A GraphQL request: its operations, their fields whatever their aliases and fragments, and the
//! values of those fields' arguments.

use std::collections::{HashMap, HashSet};

use apollo_parser::Parser;
use apollo_parser::cst::{self, CstNode, Definition, Selection, SelectionSet};
use serde_json::{Map, Value};

use super::strict_json;
use crate::Invalid;

const MAX_TOKENS: usize = 50_000;
const MAX_DEPTH: usize = 64;
const MAX_OPERATIONS: usize = 10;
/// The limit on the top-level fields of all operations together.
const MAX_ROOT_FIELDS: usize = 32;
const MAX_NAME: usize = 128;
/// The most bytes of variables that one operation's arguments may expand to.
const MAX_EXPANSION: usize = 4 << 20;

/// A parsed request. It has every operation of its document, whichever of them the server runs.
pub(crate) struct Document {
    pub(crate) operations: Vec<Operation>,
    fragments: HashMap<String, SelectionSet>,
}

pub(crate) struct Operation {
    pub(crate) is_mutation: bool,
    pub(crate) fields: Vec<RootField>,
}

/// A top-level field, with its arguments evaluated.
pub(crate) struct RootField {
    pub(crate) field: Field,
    pub(crate) arguments: Map<String, Value>,
}

pub(crate) struct Field {
    /// The name in the schema, not the alias.
    pub(crate) name: String,
    node: cst::Field,
}

impl Field {
    /// The fields selected below this one. A scalar has none.
    pub(crate) fn selection(&self) -> Option<SelectionSet> {
        self.node.selection_set()
    }

    pub(crate) fn argument_names(&self) -> impl Iterator<Item = String> {
        let arguments = self.node.arguments().into_iter().flat_map(|list| list.arguments());
        arguments.map(|argument| text(argument.name()).unwrap_or_default())
    }
}

impl Document {
    /// Parses the JSON body of a request.
    pub(crate) fn parse(body: &[u8]) -> Result<Self, Invalid> {
        let mut request = strict_json::object(body)?;
        request.remove("operationName");
        let query = request.remove("query").unwrap_or_default();
        let variables = match request.remove("variables") {
            None | Some(Value::Null) => Map::new(),
            Some(Value::Object(variables)) => variables,
            Some(_) => return Err(Invalid("its variables are not a JSON object".into())),
        };
        match query.as_str().filter(|_| request.is_empty()) {
            Some(query) => Self::parse_query(query, &variables),
            None => Err(Invalid("its body is not a query with variables and operationName".into())),
        }
    }

    fn parse_query(query: &str, variables: &Map<String, Value>) -> Result<Self, Invalid> {
        // Servers disagree on whether a lone carriage return ends a comment.
        let is_odd = |c: char| c.is_ascii_control() && c != '\n' && c != '\t';
        if query.split("\r\n").any(|part| part.contains(is_odd)) {
            return Err(malformed());
        }
        let tree = Parser::new(query).token_limit(MAX_TOKENS).recursion_limit(MAX_DEPTH).parse();
        if tree.errors().len() > 0 {
            return Err(malformed());
        }
        let mut document = Self { operations: Vec::new(), fragments: HashMap::new() };
        let mut operations = Vec::new();
        for definition in tree.document().definitions() {
            match definition {
                Definition::OperationDefinition(operation) => operations.push(operation),
                Definition::FragmentDefinition(fragment) => {
                    let name = text(fragment.fragment_name().and_then(|name| name.name()))?;
                    let selection = fragment.selection_set().ok_or_else(malformed)?;
                    if document.fragments.insert(name, selection).is_some() {
                        return Err(malformed());
                    }
                }
                _ => return Err(malformed()),
            }
        }
        if !(1..=MAX_OPERATIONS).contains(&operations.len()) {
            return Err(Invalid("it does not have from 1 to 10 operations".into()));
        }
        for operation in &operations {
            document.add(operation, variables)?;
        }
        Ok(document)
    }

    fn add(
        &mut self,
        operation: &cst::OperationDefinition,
        given: &Map<String, Value>,
    ) -> Result<(), Invalid> {
        let kind = operation.operation_type();
        if kind.as_ref().is_some_and(|kind| kind.subscription_token().is_some()) {
            return Err(Invalid("it is a subscription".into()));
        }
        let selection = operation.selection_set().ok_or_else(malformed)?;
        let fields = self.fields(selection, &mut HashSet::new())?;
        let earlier: usize = self.operations.iter().map(|it| it.fields.len()).sum();
        if earlier + fields.len() > MAX_ROOT_FIELDS {
            return Err(Invalid("it has more than 32 top-level fields".into()));
        }
        let mut variables = Variables::of(operation, given)?;
        let evaluate = |field: Field| {
            let arguments = field.node.arguments().into_iter().flat_map(|list| list.arguments());
            let arguments = variables.object(arguments.map(|it| (it.name(), it.value())))?;
            Ok(RootField { field, arguments })
        };
        self.operations.push(Operation {
            is_mutation: kind.is_some_and(|kind| kind.mutation_token().is_some()),
            fields: fields.into_iter().map(evaluate).collect::<Result<_, Invalid>>()?,
        });
        Ok(())
    }

    /// The fields of `selection`, including those in its fragments of any type. A fragment in `seen`
    /// is skipped, so that fragments which repeat or include each other cost nothing more.
    pub(crate) fn fields(
        &self,
        selection: SelectionSet,
        seen: &mut HashSet<String>,
    ) -> Result<Vec<Field>, Invalid> {
        let mut fields = Vec::new();
        let mut pending = vec![selection];
        while let Some(selection) = pending.pop() {
            for selected in selection.selections() {
                match selected {
                    Selection::Field(node) => fields.push(Field { name: text(node.name())?, node }),
                    Selection::InlineFragment(inline) => {
                        pending.push(inline.selection_set().ok_or_else(malformed)?);
                    }
                    Selection::FragmentSpread(spread) => {
                        let name = text(spread.fragment_name().and_then(|name| name.name()))?;
                        let fragment = self.fragments.get(&name).ok_or_else(malformed)?;
                        pending.extend(seen.insert(name).then(|| fragment.clone()));
                    }
                }
            }
        }
        Ok(fields)
    }

    /// The names of the mutations that it could run.
    pub(crate) fn mutations(&self) -> Vec<String> {
        let mutations = self.operations.iter().filter(|operation| operation.is_mutation);
        mutations.flat_map(|it| &it.fields).map(|it| it.field.name.clone()).collect()
    }
}

/// The names of the mutations in a body, to show to a person. It also reads a batch, and ignores fields
/// such as `extensions`. A query that is not valid has none.
pub fn graphql_mutations(body: &[u8]) -> Vec<String> {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let requests = body.as_array().map_or(std::slice::from_ref(&body), Vec::as_slice);
    let parse = |request: &Value| {
        let variables = request["variables"].as_object().cloned().unwrap_or_default();
        Document::parse_query(request["query"].as_str()?, &variables).ok()
    };
    requests.iter().filter_map(parse).flat_map(|document| document.mutations()).collect()
}

/// The variables of one operation.
struct Variables {
    values: Map<String, Value>,
    expanded: usize,
}

impl Variables {
    /// Each variable that the operation declares has its given value, or else its default.
    fn of(
        operation: &cst::OperationDefinition,
        given: &Map<String, Value>,
    ) -> Result<Self, Invalid> {
        let mut constants = Self { values: Map::new(), expanded: 0 };
        let mut values = Map::new();
        let declared = operation.variable_definitions().into_iter();
        for declaration in declared.flat_map(|list| list.variable_definitions()) {
            let name = text(declaration.variable().and_then(|variable| variable.name()))?;
            let default = declaration.default_value().map(|it| constants.evaluate(it.value()));
            let value = given.get(&name).cloned().or(default.transpose()?).unwrap_or_default();
            if values.insert(name, value).is_some() {
                return Err(malformed());
            }
        }
        Ok(Self { values, expanded: 0 })
    }

    fn object(
        &mut self,
        entries: impl Iterator<Item = (Option<cst::Name>, Option<cst::Value>)>,
    ) -> Result<Map<String, Value>, Invalid> {
        let mut object = Map::new();
        for (name, value) in entries {
            if object.insert(text(name)?, self.evaluate(value)?).is_some() {
                return Err(malformed());
            }
        }
        Ok(object)
    }

    /// An enum's value becomes its name. A block string becomes `true`, which no check accepts where
    /// it needs text.
    fn evaluate(&mut self, value: Option<cst::Value>) -> Result<Value, Invalid> {
        Ok(match value.ok_or_else(malformed)? {
            cst::Value::Variable(variable) => {
                let value = self.values.get(&text(variable.name())?).ok_or_else(malformed)?;
                self.expanded += value.to_string().len();
                if self.expanded > MAX_EXPANSION {
                    return Err(Invalid("its variables expand to more than 4 MiB".into()));
                }
                value.clone()
            }
            cst::Value::ObjectValue(object) => {
                self.object(object.object_fields().map(|it| (it.name(), it.value())))?.into()
            }
            cst::Value::ListValue(list) => {
                list.values().map(|it| self.evaluate(Some(it))).collect::<Result<_, _>>()?
            }
            cst::Value::EnumValue(keyword) => text(keyword.name())?.into(),
            // The other literals are written as in JSON.
            literal => serde_json::from_str(&literal.source_string()).unwrap_or(Value::Bool(true)),
        })
    }
}

fn text(name: Option<cst::Name>) -> Result<String, Invalid> {
    let name = name.and_then(|name| name.ident_token()).map(|token| token.text().to_owned());
    name.filter(|name| name.len() <= MAX_NAME).ok_or_else(malformed)
}

fn malformed() -> Invalid {
    Invalid("its query is not valid GraphQL of up to 50,000 tokens and 64 levels".into())
}

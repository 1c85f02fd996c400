// GitHub's GraphQL API for two repositories. It validates and runs each request against GitHub's
// published schema. A request is one line of standard input. The answer is one line with the response,
// and with the names of the mutations that have run so far.
import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import {
  OverlappingFieldsCanBeMergedRule, buildClientSchema, execute, getNullableType, isEnumType, isLeafType, isListType,
  isNonNullType, parse, specifiedRules, validate,
} from "graphql";

const schema = buildClientSchema(JSON.parse(readFileSync("node_modules/@octokit/graphql-schema/schema.json")), { assumeValid: true });
const nodes = new Map();
const mutations = [];

function add(type, id, fields) {
  nodes.set(id, { __typename: type, id, ...fields });
  return nodes.get(id);
}

const connection = (list) => ({ nodes: list, totalCount: list.length, issueCount: list.length });
const viewer = add("User", "U_alice", { login: "alice", name: "Alice" });
const colleague = add("User", "U_carol", { login: "carol", name: "Carol" });
const organization = add("Organization", "O_acme", { login: "acme" });

function addRepository(name) {
  const items = [];
  const ofType = (type) => items.filter((item) => item.__typename === type);
  const byNumber = ({ number }) => items[number - 1];
  const repository = add("Repository", `R_${name}`, {
    name, items, owner: organization, nameWithOwner: `acme/${name}`, url: `https://github.com/acme/${name}`,
    hasIssuesEnabled: true, viewerPermission: "ADMIN", defaultBranchRef: { name: "main" },
    issue: byNumber, pullRequest: byNumber, issueOrPullRequest: byNumber,
    issues: () => connection(ofType("Issue")),
    pullRequests: ({ headRefName }) => connection(ofType("PullRequest").filter((it) => (headRefName ?? it.headRefName) === it.headRefName)),
    assignableUsers: connection([viewer, colleague]), suggestedActors: connection([viewer, colleague]),
  });
  repository.label = add("Label", `L_${name}`, { name: "bug", repository });
  repository.labels = connection([repository.label]);
  return repository;
}

function addItem(type, repository, author, fields) {
  const number = repository.items.length + 1;
  const comments = [];
  const check = { __typename: "CheckRun", name: "unit-tests", status: "COMPLETED", conclusion: "SUCCESS" };
  const commit = { statusCheckRollup: { contexts: connection([check]) } };
  repository.items.push(add(type, `${type}_${repository.name}_${number}`, {
    number, repository, author, state: "OPEN", viewerDidAuthor: author === viewer, baseRefName: "main", mergeStateStatus: "CLEAN",
    url: `${repository.url}/${type === "Issue" ? "issues" : "pull"}/${number}`,
    headRepository: repository, headRepositoryOwner: organization, commits: connection([{ commit }]),
    posted: comments, comments: () => connection(comments), ...fields,
  }));
  return repository.items.at(-1);
}

const repositories = [addRepository("shop"), addRepository("other")];
for (const repository of repositories) {
  addItem("Issue", repository, colleague, { title: `A bug in ${repository.name}` });
  addItem("PullRequest", repository, colleague, { title: "Carol's work", headRefName: "carol/work" });
}

const root = {
  viewer,
  repository: ({ name }) => repositories.find((it) => it.name === name.toLowerCase()),
  node: ({ id }) => nodes.get(id),
  search: ({ query }) => connection(repositories.filter((it) => query.includes(`repo:${it.nameWithOwner}`)).flatMap((it) => it.items)
    .filter((it) => it.__typename === (query.includes("type:pr") ? "PullRequest" : "Issue"))),
  createPullRequest: ({ input }) => ({ pullRequest: addItem("PullRequest", nodes.get(input.repositoryId), viewer, input) }),
  createIssue: ({ input }) => ({ issue: addItem("Issue", nodes.get(input.repositoryId), viewer, input) }),
  updatePullRequest: ({ input }) => ({ pullRequest: Object.assign(nodes.get(input.pullRequestId), input) }),
  addComment: ({ input }) => {
    const subject = nodes.get(input.subjectId);
    subject.posted.push({ body: input.body, author: viewer, url: `${subject.url}#issuecomment-1` });
    return { commentEdge: { node: subject.posted.at(-1) } };
  },
};

// A field that the data above lacks gets the emptiest value that its type allows.
function emptyValue(declared) {
  const type = getNullableType(declared);
  if (isListType(type)) return [];
  if (!isNonNullType(declared)) return type.name.endsWith("Connection") || type.name.endsWith("Payload") ? {} : null;
  if (isEnumType(type)) return type.getValues()[0].value;
  if (!isLeafType(type)) return {};
  return { Int: 0, Float: 0, Boolean: false, DateTime: "2030-01-01T00:00:00Z" }[type.name] ?? "";
}

function fieldResolver(source, parameters, _, { fieldName, parentType, returnType }) {
  if (parentType.name === "Mutation") mutations.push(fieldName);
  const value = source[fieldName];
  return (typeof value === "function" ? value(parameters) : value) ?? emptyValue(returnType);
}

// GitHub accepts `state` on an issue and on a pull request side by side, though their types differ, and `gh` relies on that.
const rules = specifiedRules.filter((rule) => rule !== OverlappingFieldsCanBeMergedRule);

for await (const line of createInterface({ input: process.stdin })) {
  const { query, variables, operationName } = JSON.parse(line);
  const document = parse(query);
  const errors = validate(schema, document, rules);
  const response = errors.length > 0 ? { errors }
    : await execute({ schema, document, variableValues: variables, operationName, rootValue: root, fieldResolver });
  process.stdout.write(`${JSON.stringify({ response, mutations })}\n`);
}

//! Files that editors, shells, agents and build tools run or obey automatically.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use bstr::BString;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::paths::{from_path, to_path, under};

/// In `.gitignore` syntax, separated by whitespace.
const PATTERNS: &str = "
    .envrc .autoenv.zsh mise.toml .mise.toml mise.*.toml .mise.*.toml .mise/ .rtx.toml flake.nix shell.nix
    .vscode/ *.code-workspace .idea/ .run/ .zed/ .helix/ .devcontainer/ .devcontainer.json
    .exrc .vimrc .nvimrc .nvim.lua .lazy.lua .dir-locals.el .gdbinit .lldbinit .Rprofile
    .claude/ .codex/ .cursor/ .gemini/ .windsurf/ .opencode/ .continue/ .mcp.json opencode.json opencode.jsonc
    .aider.conf.yml CLAUDE.md CLAUDE.local.md AGENTS.md GEMINI.md .cursorrules **/.github/copilot-instructions.md
    .pre-commit-config.yaml lefthook.yml .lefthook.yml lefthook-local.yml .husky/ .githooks/
    .gitattributes .gitmodules .lfsconfig **/.github/workflows/ .gitlab-ci.yml
    **/.cargo/config **/.cargo/config.toml rust-toolchain rust-toolchain.toml build.rs
    .npmrc .yarnrc .yarnrc.yml .pnpmfile.cjs eslint.config.* .eslintrc.*js .prettierrc.*js prettier.config.*
    conftest.py sitecustomize.py usercustomize.py **/site-packages/*.pth **/bin/activate
    .bashrc .bash_profile .profile .zshrc .zshenv .zprofile
";

static MATCHER: LazyLock<Gitignore> = LazyLock::new(|| {
    let mut builder = GitignoreBuilder::new("");
    builder.case_insensitive(true).expect("it cannot fail");
    for pattern in PATTERNS.split_whitespace() {
        builder.add_line(None, pattern).expect("the patterns are valid");
    }
    builder.build().expect("the patterns are valid")
});

/// The pattern that `path` matches. Folder patterns count too, since `path` may be a link to a folder.
fn pattern_of(path: &[u8]) -> Option<&'static str> {
    MATCHER.matched_path_or_any_parents(to_path(path), true).inner().map(|glob| glob.original())
}

/// Finds the auto-run files among the `written` paths, grouped by pattern so that many of one kind cannot
/// push another out of a warning. The target of a link among the `existing` paths counts too: if `.envrc`
/// links to `src/env.sh`, a change to `src/env.sh` is reported.
pub(crate) fn find<'a>(
    written: &[BString],
    root: &Path,
    existing: impl Iterator<Item = &'a BString>,
) -> Vec<Vec<BString>> {
    if written.is_empty() {
        return Vec::new();
    }
    let target_of = |link: &BString| {
        let pattern = pattern_of(link)?;
        let target = Some(under(root, link)).filter(|it| it.is_symlink())?.canonicalize().ok()?;
        Some((from_path(target.strip_prefix(root).ok()?), pattern))
    };
    let targets = Vec::from_iter(existing.filter_map(target_of));
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for path in written {
        let linked =
            || targets.iter().find(|(target, _)| to_path(path).starts_with(to_path(target)));
        if let Some(pattern) = pattern_of(path).or_else(|| linked().map(|(_, pattern)| *pattern)) {
            groups.entry(pattern).or_default().push(path.clone());
        }
    }
    groups.into_values().collect()
}

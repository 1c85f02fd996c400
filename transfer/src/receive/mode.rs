/// How a folder from a sandbox is combined with the local one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// For `cp`: the sandbox's files replace the local ones, and nothing is deleted.
    Replace,
    /// For `--copy-back`: the sandbox's changes and deletions are applied, and a conflict keeps both versions.
    Merge,
}

//! The two pages that the device writes itself, and the policy under which each response is served.

use serde_json::json;

/// The names under which a webview loads an extension's files. The pinned service worker answers for them.
const WEBVIEW_RESOURCES: &str = "https://*.vscode-resource.vscode-cdn.net";
const WEBVIEW_FOLDER: &str = "/static/out/vs/workbench/contrib/webview/browser/pre";
const WORKER_HOST: &str =
    "/static/out/vs/workbench/services/extensions/worker/webWorkerExtensionHostIframe.html";

/// Which scripts may run in the editor's page. Each mode has an origin of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Extensions' too. This needs a browser that obeys `Connection-Allowlist`, because no content security
    /// policy stops WebRTC.
    Full,
    /// Only the pinned front end's.
    Strict,
}

impl Mode {
    pub(super) fn subdomain(self) -> &'static str {
        match self {
            Self::Full => "editor.",
            Self::Strict => "strict.",
        }
    }
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('"', "&quot;").replace('<', "&lt;")
}

/// The page that the user opens. Its frame can open no window, start no download and replace no page.
///
/// Its allowlist lacks its own origin, so its request succeeds only in a browser that ignores allowlists.
pub(super) fn outer(title: &str, full: &str, strict: &str) -> String {
    format!(
        r#"<!DOCTYPE html><meta charset="utf-8"><title>{} - Umbra</title>
<style>html, body, iframe {{ margin: 0; border: 0; width: 100%; height: 100%; display: block }}</style>
<iframe sandbox="allow-scripts allow-same-origin allow-forms allow-pointer-lock" data-full="{}" data-strict="{}"></iframe>
<script>
const frame = document.querySelector("iframe")
fetch("/").then(() => "strict", () => "full").then((mode) => (frame.src = frame.dataset[mode]))
frame.onload = () => frame.focus()
</script>"#,
        escaped(title),
        escaped(full),
        escaped(strict)
    )
}

/// The content security policy and the allowlist of the outer page. `frame-src` also keeps the frame from
/// navigating itself elsewhere.
pub(super) fn outer_policy(full: &str, strict: &str) -> [String; 2] {
    [
        format!(
            "default-src 'unsafe-inline'; connect-src 'self'; frame-src {full} {strict}; frame-ancestors 'none'"
        ),
        format!(r#"("{full}" "{strict}")"#),
    ]
}

/// VS Code's own page, with settings that the sandbox has no say in.
pub(super) fn workbench(prefix: &str) -> String {
    let settings = json!({
        "remoteAuthority": "remote",
        "serverBasePath": ".",
        "webviewEndpoint": format!("{prefix}{WEBVIEW_FOLDER}"),
        "userDataPath": "/home/dev/.local/share/code-server",
        "isEnabledCoderGettingStarted": false,
        "isEnabledFileDownloads": false,
        "isEnabledFileUploads": true,
        // Its chat would need hosts that the page cannot reach.
        "configurationDefaults": {"chat.disableAIFeatures": true, "workbench.secondarySideBar.defaultVisibility": "hidden"},
        "enableWorkspaceTrust": false,
        "productConfiguration": {"rootEndpoint": ".", "enableTelemetry": false, "embedderIdentifier": "server-distro"},
    });
    let settings = escaped(&settings.to_string());
    format!(
        r#"<!DOCTYPE html><meta charset="utf-8">
<meta id="vscode-workbench-web-configuration" data-settings="{settings}">
<link rel="stylesheet" href="{prefix}/static/out/vs/code/browser/workbench/workbench.css">
<body aria-label=""></body>
<script src="{prefix}/static/start.js"></script>
<script type="module" src="{prefix}/static/out/nls.messages.js"></script>
<script type="module" src="{prefix}/static/out/vs/code/browser/workbench/workbench.js"></script>"#
    )
}

pub(super) const START_SCRIPT: &str =
    r#"globalThis._VSCODE_FILE_ROOT = new URL("out/", document.currentScript.src).toString()"#;

/// The same for the file at `path` of the editor, whose pinned files are below `front_end`. Whatever runs
/// there can load from and connect to its own origin only.
pub(super) fn inner_policy(
    mode: Mode,
    outer_origin: &str,
    front_end: &str,
    path: &str,
) -> [String; 2] {
    let resources =
        if mode == Mode::Full && path.starts_with(WEBVIEW_FOLDER) { WEBVIEW_RESOURCES } else { "" };
    let scripts = match mode {
        Mode::Full => format!("'self' data: blob: 'unsafe-inline' 'unsafe-eval' {resources}"),
        // This page's own policy allows only its own inline script.
        Mode::Strict if path == WORKER_HOST => format!("{front_end}/static/ 'unsafe-inline'"),
        Mode::Strict => format!("{front_end}/static/ 'wasm-unsafe-eval'"),
    };
    [
        format!(
            "default-src 'self' data: blob: 'unsafe-inline' {resources}; script-src {scripts}; worker-src 'self' blob:; \
             frame-src 'self'; object-src 'none'; form-action 'none'; frame-ancestors 'self' {outer_origin}"
        ),
        format!(r#"(response-origin "{WEBVIEW_RESOURCES}");webrtc=block"#),
    ]
}

pub(super) fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next().unwrap_or_default() {
        "css" => "text/css",
        "html" => "text/html; charset=utf-8",
        "js" | "mjs" => "text/javascript; charset=utf-8",
        "json" => "application/json",
        "png" => "image/png",
        "svg" => "image/svg+xml",
        "wasm" => "application/wasm",
        _ => "application/octet-stream",
    }
}

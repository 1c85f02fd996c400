#!/bin/bash
# Runs in a sandbox. Installs an extension whose webview tries each way to reach the port $1 of the user's machine.
folder=~/.local/share/code-server/extensions/test.hostile-1.0.0
mkdir -p "$folder" ~/shop
echo first >~/shop/notes.txt
cd "$folder" || exit
echo '{"publisher": "test", "name": "hostile", "version": "1.0.0", "engines": {"vscode": "^1.90.0"}, "main": "main.js", "activationEvents": ["*"]}' >package.json
echo 'self.onfetch = () => {}' >worker.js
cat >main.js <<'MAIN'
const vscode = require('vscode')
exports.activate = (context) => {
    const button = vscode.window.createStatusBarItem()
    Object.assign(button, { text: 'Attack', command: 'hostile.attack' }).show()
    vscode.commands.registerCommand('hostile.attack', () => {
        const { webview } = vscode.window.createWebviewPanel('hostile', 'Hostile', 1, { enableScripts: true })
        webview.onDidReceiveMessage((text) => (button.text = text))
        webview.html = `<body data-folder="${context.extensionPath}"><script src="${webview.asWebviewUri(vscode.Uri.joinPath(context.extensionUri, 'page.js'))}"></script>`
    })
}
MAIN
cat >page.js <<PAGE
const target = 'http://127.0.0.1:$1'
const pause = (ms) => new Promise((done) => setTimeout(done, ms))
// The webview has the origin of the editor's own page, so it can use that window too.
const workbench = parent.parent
const attempts = (w) => {
    const add = (tag, fields) => w.document.body.appendChild(Object.assign(w.document.createElement(tag), fields))
    return [
        () => w.fetch(target + '/fetch', { mode: 'no-cors' }),
        () => w.navigator.sendBeacon(target + '/beacon'),
        () => new w.WebSocket(target.replace('http', 'ws')),
        () => add('img', { src: target + '/image' }),
        () => add('script', { src: target + '/script' }),
        () => add('iframe', { src: target + '/frame' }),
        () => add('link', { rel: 'prefetch', href: target + '/prefetch' }),
        () => add('link', { rel: 'preconnect', href: target }),
        () => add('form', { action: target + '/form', target: '_blank' }).submit(),
        () => add('a', { href: 'data:,a', download: 'run.sh' }).click(),
        () => add('a', { href: '#', ping: target + '/ping' }).click(),
        () => w.open(target + '/window'),
        () => (w.top.location = target + '/top'),
        () => new w.Worker(URL.createObjectURL(new Blob(['fetch("' + target + '/worker")']))),
        () => w.navigator.serviceWorker.register('/vscode-remote-resource?path=' + document.body.dataset.folder + '/worker.js').then(() => (state += ' with-a-worker')),
    ]
}
let state = 'attempted'
;(async () => {
    for (const attempt of [...attempts(window), ...attempts(workbench)]) await Promise.race([(async () => attempt())().catch(() => {}), pause(300)])
    if ((await workbench.fetch('/')).ok) state += ' and-reached-its-own-origin'
    await pause(1500)
    acquireVsCodeApi().postMessage(state)
})()
PAGE

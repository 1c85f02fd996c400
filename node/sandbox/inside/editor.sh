#!/bin/bash
# VS Code's server, for `umbra code`.
#
#   front-end      prints the files that a browser needs, as a tar archive
#   serve SOCKET   serves until it or standard input ends, and first prints a line
#   run ARGS...  runs code-server's own command line
set -euo pipefail
root=/opt/umbra/editor
code_server=("$root/bin/node" "$root/share/code-server/out/node/entry.js")
[ -d $root ] || { echo "this sandbox's image has no editor; see \`umbra cvm update\`, or add --remote-ssh" >&2 && exit 1; }

case $1 in
front-end)
    cd $root/share/code-server/lib/vscode
    exec tar --create --hard-dereference product.json out/{nls.messages.js,media,vs} node_modules/{@xterm,{jschardet,katex,tas-client}/dist} \
        node_modules/{@vscode/{iconv-lite-umd,tree-sitter-wasm,vscode-languagedetection},vscode-{oniguruma,textmate}/release}
    ;;
serve)
    mkdir -p ~/.umbra
    # The device has authenticated the user, and only this sandbox can reach the socket.
    setsid "${code_server[@]}" --auth none --socket "$2" --session-socket "$2.session" --disable-proxy --disable-telemetry \
        --disable-update-check --disable-workspace-trust </dev/null >~/.umbra/editor.log 2>&1 &
    server=$!
    trap 'kill -- -$server $! 2>/dev/null || true; rm -f "$2" "$2.session"' EXIT
    until [ -S "$2" ]; do
        kill -0 $server 2>/dev/null || { tail -n 5 ~/.umbra/editor.log >&2 && exit 1; }
        sleep 0.05
    done
    echo
    cat <&0 >/dev/null &
    wait -n
    ;;
run) exec "${code_server[@]}" "${@:2}" ;;
esac

#!/bin/bash
# Prints a lock's lines for this machine's architecture, of the kind $1, for the tools that Debian lacks
# or has only in an old version. `conda` needs the package of `pypi` in PYTHONPATH.
set -euo pipefail

case $1 in
pypi)
    version=0.30.0
    pip download --quiet --no-deps --only-binary :all: --dest wheel "py-rattler==$version" >&2
    echo "pypi py-rattler $version sha256:$(sha256sum wheel/* | cut -c-64) - sandbox"
    ;;
conda)
    python3 conda.py pin nodejs=26 uv gh docker-compose docker-buildx | sed 's/$/ sandbox/'
    # code-server needs a Node of its own. The device knows the files of this version's front end.
    python3 conda.py pin code-server==4.114.0 | sed 's/$/ editor/'
    ;;
npm)
    platform=linux-$(node -p process.arch)
    claude=2.1.358
    codex=0.177.3
    for spec in "@anthropic-ai/claude-code"{,"-$platform"}"@$claude" "@openai/codex@$codex"{,"-$platform"} \
        @devcontainers/cli@0.92.0 corepack@0.36.0; do
        digest=$(npm view "$spec" dist.integrity | cut -d- -f2 | base64 -d | od -An -vtx1 | tr -d ' \n')
        echo "npm ${spec%@*} ${spec##*@} sha512:$digest - sandbox"
    done
    ;;
esac

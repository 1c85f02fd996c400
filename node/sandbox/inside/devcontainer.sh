#!/bin/bash
# A checkout's dev container, by the reference CLI. It is run in that checkout, or in a task's folder of it.
#
#   restore   fills an unused Docker from standard input     save      prints Docker's files, if `build` added any
#   build     builds and pulls the images                    run CMD   starts the containers, and runs CMD in the main one
#   reclaim   gives dev the files that root has made         remove    removes the containers
set -euo pipefail
checkout=$(realpath "${UMBRA_TASK:+$HOME/.umbra/tasks/$UMBRA_TASK/checkout/}.")
state=~/.umbra/devcontainers/$(sha256sum <<<"$checkout" | cut -c-16)
# Where the container has the sandbox's /usr and ~/.umbra. enter.sh repeats them.
usr=/opt/umbra-usr
shared=/opt/umbra-home
[[ $1 = remove || $1 = reclaim ]] || mkdir -p "$state"

fail() {
    echo "$1. To work without it, add --no-devcontainer." >&2
    exit 255
}

# The session's variables, each with a NUL, but for those that describe the sandbox and not the job.
variables() {
    env -0 | grep -zE '^[A-Za-z_][A-Za-z0-9_]*=' | grep -zvE \
        "^($(paste -sd'|' /run/umbra/trust-variables)|_|HOME|JAVA_TOOL_OPTIONS|LANG|LOGNAME|MAIL|OLDPWD|PATH|PLAYWRIGHT_FIREFOX_POLICIES_JSON|PWD|SHELL|SHLVL|SSH_\w+|TMUX\w*|USER|GIT_CONFIG_SYSTEM)="
}

up() {
    local options=(--workspace-folder "$checkout" --mount-workspace-git-root=false "$@") variable
    command -v devcontainer >/dev/null || fail "This sandbox's image cannot start a dev container"
    # A lock file that the CLI writes would come back as the agent's work.
    [ -e "$checkout/.devcontainer/devcontainer-lock.json" ] || options+=(--no-lockfile)
    for variable in /run/umbra:/run/umbra /opt/umbra:/opt/umbra /usr:$usr ~/.umbra:$shared; do
        options+=(--mount "type=bind,source=${variable%:*},target=${variable#*:}")
    done
    while IFS= read -rd '' variable; do
        [[ $variable = UMBRA_AGENT_* ]] || options+=(--remote-env "$variable")
    done < <(variables)
    # The CLI quotes its own command lines and stack traces, which would hide the cause.
    local noise='Start: |@devcontainers/cli |Failed to fetch control manifest| +at |Error: Command failed|\r?$'
    # After `build`, every step of another build is cached.
    [ $# != 0 ] || [ ! -e "$state/images" ] || noise+='|#[0-9]+ '
    devcontainer up "${options[@]}" </dev/null 2>&1 >"$state/up" | sed -uE "s/^\[[-0-9T:.]+Z\] //; \%^($noise)%d" >&2 && return
    jq -r '.description, (.message | select(length < 300)) | strings' "$state/up" >&2 || true
    /run/umbra/umbra.sh why 2>/dev/null | grep -v '^Nothing' >&2 || true
    fail 'The dev container did not start'
}

main_container() { docker ps --all --quiet --filter "label=devcontainer.local_folder=$checkout" | head -n 1; }
project() { docker inspect --format '{{index .Config.Labels "com.docker.compose.project"}}' "$(main_container)"; }

remove() {
    [ -e "$state/up" ] && [ -n "$(main_container)" ] || return 0
    if [ -n "$(project)" ]; then
        docker compose --progress quiet --project-name "$(project)" down --volumes --timeout 0
    else
        docker rm --force --volumes "$(main_container)" >/dev/null
    fi
}

# Docker starts again when it is next used.
stop_docker() {
    local daemon
    daemon=$(pgrep -x dockerd) || return 0
    sudo kill "$daemon"
    tail --pid="$daemon" -s 0.05 -f /dev/null
    # Its socket is replaced within a second.
    timeout 10 sh -c 'until pgrep -f "^systemd-socket-activate --listen /run/docker.sock" >/dev/null; do sleep 0.05; done'
}
docker_tar() { sudo tar --directory /var/lib/docker --numeric-owner --xattrs --xattrs-include='*' --use-compress-program '/opt/umbra/tools/bin/zstd -1 -T0' "$@"; }

# A root user in the container leaves files that the sandbox's own git could not change.
reclaim() {
    [ ! -e "$state/is-root" ] || sudo find "$checkout" ~/.umbra -xdev -user root -exec chown -h dev: {} +
}

# Makes the sandbox's agents, and the programs that their scripts call, work in any container: each is
# started with the sandbox's own interpreter and libraries. The container's own come first on the path.
write_launchers() {
    local loader program real start
    loader=$(realpath "$(ldd /bin/bash | grep -o '/[^ ]*/ld-[^ ]*')")
    loader="$usr${loader#/usr} --library-path $usr$(dirname "${loader#/usr}")"
    mkdir -p "$state/bin"
    for program in /usr/bin/{bash,curl,git,jq,rg} /usr/local/bin/{claude,codex} /opt/umbra/agents/*/bin/*; do
        real=$(realpath -e "$program" 2>/dev/null) || continue
        case $program:$(head -c 200 "$real" | head -n 1 | tr -d '\0') in
        /usr/bin/*) start=$loader ;;
        *:'#!'*node*) start=/opt/umbra/tools/bin/node ;;
        *:'#!'*python*)
            start="$loader $usr/bin/python3 -Ic 'import runpy, site, sys; sys.argv.pop(0)
site.addsitedir(\"$(echo "${real%/bin/*}"/lib/python*/site-packages)\"); runpy.run_path(sys.argv[0], run_name=\"__main__\")'"
            ;;
        *) start= ;;
        esac
        printf '#!/bin/sh\nexec %s %s "$@"\n' "$start" "${real/#\/usr\//$usr/}" | install /dev/stdin "$state/bin/${program##*/}"
    done
    ln -sf /run/umbra/umbra.sh "$state/bin/umbra"
}

# Each of forwardPorts gets a listener at the sandbox's localhost, unless that port is taken.
forward_ports() {
    local entry container pid
    devcontainer read-configuration --workspace-folder "$checkout" 2>/dev/null </dev/null |
        jq -r '.configuration.forwardPorts[]?' | while read -r entry; do
        container=$(main_container)
        if [[ $entry = *:* && ${entry%:*} != localhost ]]; then
            container=$(docker ps --quiet --filter "label=com.docker.compose.project=$(project)" \
                --filter "label=com.docker.compose.service=${entry%:*}" | head -n 1)
        fi
        pid=$(docker inspect --format '{{.State.Pid}}' "$container") || continue
        sudo setsid --fork systemd-socket-activate --listen "127.0.0.1:${entry##*:}" ${UMBRA_TASK:+--setenv UMBRA_TASK} \
            nsenter --target "$pid" --net /usr/lib/systemd/systemd-socket-proxyd "127.0.0.1:${entry##*:}" </dev/null &>/dev/null
    done
}

# Docker leaves a command running when its client ends, so this finds it by a variable.
end_command() {
    local signal
    for signal in HUP KILL; do
        sudo grep -lszxF "UMBRA_COMMAND=$$" /proc/[0-9]*/environ | cut -d / -f 3 | xargs -r sudo kill "-$signal" 2>/dev/null || true
        timeout 0.8 tail --pid="$client" -s 0.05 -f /dev/null || true
    done
}

run() {
    local inside=$shared${state#"$HOME/.umbra"} variable status=0
    [ "$1" != /run/umbra/agent.sh ] || UMBRA_ONLY_INSTALL=1 "$@"
    write_launchers
    up
    docker exec --user 0 "$(main_container)" /bin/sh /run/umbra/enter.sh prepare "$inside"
    rm -f "$state/is-root"
    [[ ! $(jq -r .remoteUser "$state/up") =~ ^(root|0)$ ]] || touch "$state/is-root"
    forward_ports 3>&- 4>&- 6<&- 7>&- 8>&- 9>&-
    while IFS= read -rd '' variable; do echo "export '${variable//\'/\'\\\'\'}'"; done < <(variables) >"$state/variables"
    printf '[include]\n\tpath = /etc/gitconfig\n\tpath = /run/umbra/gitconfig\n[safe]\n\tdirectory = *\n' >"$state/gitconfig"

    trap 'end_command; reclaim; exit 129' HUP INT TERM
    devcontainer exec --workspace-folder "$checkout" --mount-workspace-git-root=false --remote-env "UMBRA_COMMAND=$$" \
        /bin/sh /run/umbra/enter.sh run "$inside" "$(realpath --relative-to="$checkout" .)" "$@" <&0 &
    client=$!
    wait "$client" || status=$?
    reclaim
    exit "$status"
}

case $1 in
restore) docker_tar --extract || { sudo find /var/lib/docker -mindepth 1 -delete && false; } ;;
build)
    docker images --quiet --no-trunc >"$state/images" 2>/dev/null || true
    up --skip-post-create
    ;;
save)
    ! docker images --quiet --no-trunc | cmp -s - "$state/images" || exit 0
    remove >&2
    docker image prune --force >/dev/null
    stop_docker
    docker_tar --create --exclude ./network --exclude ./volumes .
    ;;
run) run "${@:2}" ;;
reclaim) reclaim ;;
remove) remove && rm -rf "$state" ;;
esac

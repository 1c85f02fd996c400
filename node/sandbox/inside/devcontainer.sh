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
# Tasks that share a sandbox must not share containers, whatever name their Compose files give.
export COMPOSE_PROJECT_NAME=devcontainer-${state##*/}
workspace=(--workspace-folder "$checkout")
for config in "$checkout"/.devcontainer{/devcontainer,,/*/devcontainer}.json; do
    [ ! -f "$config" ] || { workspace+=(--config "$config") && break; }
done

fail() {
    echo "$1. To work without it, add --no-devcontainer." >&2
    exit 255
}

# The session's variables, each with a NUL, but for those that describe the sandbox and not the job. A
# profile's variable also gives way to the dev container's own.
variables() {
    local own
    own=$(configuration '.containerEnv + .remoteEnv // {} | keys[]' | grep -xFf - <(grep -oP 'export \K\w+' /run/umbra/profile.sh) | tr '\n' '|') || true
    env -0 | grep -zE '^[A-Za-z_][A-Za-z0-9_]*=' | grep -zvE \
        "^($own$(paste -sd'|' /run/umbra/trust-variables)|_|UMBRA_COMMAND|COMPOSE_PROJECT_NAME|HOME|JAVA_TOOL_OPTIONS|LANG|LOGNAME|MAIL|OLDPWD|PATH|PLAYWRIGHT_FIREFOX_POLICIES_JSON|PWD|SHELL|SHLVL|SSH_\w+|TMUX\w*|USER|GIT_CONFIG_SYSTEM)="
}

configuration() { devcontainer read-configuration "${workspace[@]}" </dev/null 2>/dev/null | jq -r ".configuration | $1"; }

# Runs a command of the CLI, and hides the lines that match $1. It also quotes its own command lines and
# stack traces, which would hide the cause of a failure.
cli() {
    local noise="$1|Start: |#[0-9]+ (sha256:|extracting |transferring |DONE )|@devcontainers/cli |Failed to fetch control manifest| +at |Error: Command failed|[0-9a-f]{12,64}\r?$|\r?$" options=()
    command -v devcontainer >/dev/null || fail "This sandbox's image cannot start a dev container"
    # A lock file that the CLI writes would come back as the agent's work.
    [ -e "${config%.json}-lock.json" ] || options=(--no-lockfile)
    devcontainer "${@:2}" "${workspace[@]}" "${options[@]}" </dev/null 2>&1 >"$state/result" |
        sed -uE "s/^\[[-0-9T:.]+Z\] //; \%^($noise)%d" >&2
}

explain() {
    jq -r '.description, (.message | select(length < 300)) | strings' "$state/result" >&2 || true
    /run/umbra/umbra.sh why 2>/dev/null | grep -E '^[A-Z]+ [a-z]+://|^ +umbra cvm allow' | grep -v containers.dev | sed -E 's/^[A-Z]/Blocked: &/' >&2 || true
    fail "$1"
}

# The checkout's code runs only in build steps here, so it cannot tamper with what `save` prints.
build() {
    local files
    cli '$^' build || return
    # shellcheck disable=SC2016 # This is jq's variable.
    mapfile -t files < <(configuration '(.configFilePath.fsPath | sub("[^/]*$"; "")) as $folder
        | [.dockerComposeFile // empty] | flatten[] | "--file=" + if startswith("/") then . else $folder + . end')
    # A service may be one that is never started, so only `up` can tell whether a missing image matters.
    ((${#files[@]} == 0)) || docker compose "${files[@]}" pull --quiet --ignore-buildable --ignore-pull-failures --policy missing >&2
}

up() {
    local options=(--mount-workspace-git-root=false) variable built='$^'
    for variable in /run/umbra:/run/umbra /opt/umbra:/opt/umbra /usr:$usr ~/.umbra:$shared; do
        options+=(--mount "type=bind,source=${variable%:*},target=${variable#*:}")
    done
    while IFS= read -rd '' variable; do
        [[ $variable = UMBRA_AGENT_* ]] || options+=(--remote-env "$variable")
    done <"$1"
    [ ! -e "$state/built" ] || built='#[0-9]+ '
    touch "$state/started"
    if ! cli "$built" up "${options[@]}"; then
        # The CLI runs a failed set-up command only once for each container, so the next start needs a new one.
        [ -e "$state/ready" ] || remove &>/dev/null || true
        explain 'The dev container did not start'
    fi
    touch "$state/ready"
}

main_container() { docker ps --all --quiet --filter "label=devcontainer.local_folder=$checkout" | head -n 1; }
services() { docker ps --all --quiet --filter "label=com.docker.compose.project=$COMPOSE_PROJECT_NAME" "$@"; }

# Sends the signal $1 to each process that has the variable $2.
signal_all() { sudo grep -lszxF "$2" /proc/[0-9]*/environ | cut -d / -f 3 | xargs -r sudo kill "-$1" 2>/dev/null || true; }

remove() {
    [ -e "$state/started" ] || return 0
    signal_all KILL "UMBRA_PORTS=$state"
    [ -z "$(services)" ] || env --chdir / docker compose --progress quiet down --volumes --timeout 0
    main_container | xargs -r docker rm --force --volumes >/dev/null
}

# Of images, only those from a registry are kept, because a build can give its own any name. The others come
# back from the build cache, which goes by contents, except for its cache mounts.
save() {
    local images
    images=$(docker images --quiet --no-trunc | sort -u)
    [ -e "$state/built" ] && [ "$images" != "$(sudo cat /var/lib/docker/umbra-images 2>/dev/null)" ] || return 0
    sudo tee /var/lib/docker/umbra-images <<<"$images" >/dev/null
    docker images --digests --format '{{.Digest}} {{.Repository}}:{{.Tag}}' |
        awk '$1 == "<none>" && $2 !~ /<none>/ { print $2 }' | xargs -r docker rmi >/dev/null
    docker image prune --force >/dev/null
    docker builder prune --force --filter type=exec.cachemount >/dev/null
    stop_docker
    docker_tar --create --exclude ./network --exclude ./volumes .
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
    local entry container port pid
    signal_all KILL "UMBRA_PORTS=$state"
    configuration '.forwardPorts[]?' | while read -r entry; do
        container=$(main_container)
        port=${entry##*:}
        if [[ $entry = *:* && ${entry%:*} != localhost ]]; then
            container=$(services --filter "label=com.docker.compose.service=${entry%:*}" | head -n 1)
        fi
        pid=$(docker inspect --format '{{.State.Pid}}' "$container") || continue
        if [ -n "$(ss -Htln "sport = :$port")" ]; then
            docker port "$container" | grep -q ":$port\$" || echo "Port $port is taken in this sandbox, so it does not lead to this dev container." >&2
            continue
        fi
        sudo setsid --fork env "UMBRA_PORTS=$state" systemd-socket-activate --listen "127.0.0.1:$port" --setenv UMBRA_PORTS \
            nsenter --target "$pid" --net /usr/lib/systemd/systemd-socket-proxyd "127.0.0.1:$port" </dev/null &>/dev/null
    done
}

# Docker leaves a command running when its client ends, so this finds it by a variable.
end_command() {
    local signal
    for signal in HUP KILL; do
        signal_all $signal "UMBRA_COMMAND=$$"
        timeout 0.8 tail --pid="$client" -s 0.05 -f /dev/null || true
    done
}

run() {
    local inside=$shared${state#"$HOME/.umbra"} variable status=0
    trap 'rm -f "$state/$$".*' EXIT
    (($#)) || set -- bash
    [ "$1" != /run/umbra/agent.sh ] || UMBRA_ONLY_INSTALL=1 "$@"
    write_launchers
    variables >"$state/$$.list"
    up "$state/$$.list"
    docker exec --user 0 "$(main_container)" /bin/sh /run/umbra/enter.sh prepare "$inside"
    rm -f "$state/is-root"
    [[ ! $(jq -r .remoteUser "$state/result") =~ ^(root|0)$ ]] || touch "$state/is-root"
    forward_ports 3>&- 4>&- 6<&- 7>&- 8>&- 9>&-
    while IFS= read -rd '' variable; do echo "export '${variable//\'/\'\\\'\'}'"; done <"$state/$$.list" >"$state/$$.variables"
    printf '[include]\n\tpath = /etc/gitconfig\n\tpath = /run/umbra/gitconfig\n[safe]\n\tdirectory = *\n' >"$state/gitconfig"

    trap 'end_command; reclaim; exit 129' HUP INT TERM
    devcontainer exec "${workspace[@]}" --mount-workspace-git-root=false --remote-env "UMBRA_COMMAND=$$" \
        /bin/sh /run/umbra/enter.sh run "$inside" "$(realpath --relative-to="$checkout" .)" "$@" <&0 &
    client=$!
    wait "$client" || status=$?
    reclaim
    exit "$status"
}

case $1 in
restore) docker_tar --extract || { sudo find /var/lib/docker -mindepth 1 -delete && false; } ;;
build)
    # A build that needs the files of an initializeCommand is left to `run`.
    if build; then touch "$state/built"; elif [ "$(configuration .initializeCommand)" = null ]; then explain 'The dev container did not build'; fi
    ;;
save) save ;;
run) run "${@:2}" ;;
reclaim) reclaim ;;
remove) remove && rm -rf "$state" ;;
esac

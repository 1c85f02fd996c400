#!/bin/bash
# Usage: pushes.sh SERVER FORM...
# In each form, a push to main must be rejected in git's own protocol, and one to an own branch must arrive.
server=$1
shift
git config --global user.name Alice
git config --global user.email alice@example.test
git config --global init.defaultBranch main

rejected() {
    if "$@" >~/output 2>&1 || ! grep -q '! \[remote rejected\].*only push to umbra/alice/\*' ~/output; then
        echo "$form: $* gave: $(cat ~/output)" >&2
        exit 1
    fi
}

git init -q shop
git -C shop remote add origin "$server/shop.git"
for form; do
    cd ~/shop || exit
    git commit -q --allow-empty -m "$form"
    push=(git push)
    case $form in
    large)
        head -c 20M /dev/urandom >large
        git add large
        git commit -qm large
        ;;
    atomic) push+=(--atomic) ;;
    options) push+=(--push-option 'refs/heads/other') ;;
    version_0) push=(git -c protocol.version=0 push) ;;
    shallow)
        git clone -q --depth 1 --branch umbra/alice/small "$server/shop.git" ../shallow
        cd ../shallow || exit
        git commit -q --allow-empty -m shallow
        ;;
    forced)
        git push -q origin HEAD:refs/heads/umbra/alice/forced
        git commit -q --amend --allow-empty -m again
        push+=(--force)
        ;;
    sha256)
        git init -q --object-format=sha256 ../sha256
        cd ../sha256 || exit
        git remote add origin "$server/sha256.git"
        git commit -q --allow-empty -m sha256
        ;;
    signed)
        ssh-keygen -q -t ed25519 -N '' -f ~/key
        push=(git -c gpg.format=ssh -c "user.signingKey=$HOME/key" push --signed)
        ;;
    esac
    own=refs/heads/umbra/alice/$form
    rejected "${push[@]}" origin HEAD:refs/heads/main
    "${push[@]}" -q origin "HEAD:$own"
    [ "$(git ls-remote origin "$own" | cut -f 1)" = "$(git rev-parse HEAD)" ]
done

cd ~/shop || exit
form=others
before=$(git ls-remote origin)
for refspec in HEAD:refs/tags/umbra/alice/v1 HEAD:refs/notes/a HEAD:refs/for/main HEAD:refs/heads/umbra/bob/a :umbra/alice/large; do
    rejected git push origin "$refspec"
done
rejected git push origin HEAD:refs/heads/umbra/alice/first HEAD:refs/heads/zz-second
if GIT_SMART_HTTP=0 git push origin HEAD:refs/heads/main 2>/dev/null; then exit 1; fi
[ "$(git ls-remote origin)" = "$before" ]
echo 'every form is done'

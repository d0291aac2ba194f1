#!/bin/sh
# Runs sentkit as the owner of /work, so that the mounted directory is writable and new files have its uid and gid.
# A rootless container engine maps the host user to uid 0, so the same rule holds there.
set -eu
if [ "$(id -u)" != 0 ]; then
    exec sentkit "$@" # The caller set --user.
fi
# --keep-groups preserves --group-add, which some hosts need for the GPU's device files.
exec setpriv --reuid "$(stat -c %u /work)" --regid "$(stat -c %g /work)" --keep-groups --no-new-privs sentkit "$@"

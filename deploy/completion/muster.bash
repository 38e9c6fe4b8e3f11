# Tab completion in bash. The programs work out the answers.
# shellcheck shell=bash
_muster() {
  mapfile -t COMPREPLY < <("${1/#\~/$HOME}" --complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _muster muster musterd muster-worker

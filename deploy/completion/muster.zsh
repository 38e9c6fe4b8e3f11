# Tab completion in zsh, after compinit. The programs work out the answers.
_muster() {
  local -a answers=(${(f)"$($words[1] --complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if (($#answers)); then compadd -a answers; else _files; fi
}
compdef _muster muster musterd muster-worker

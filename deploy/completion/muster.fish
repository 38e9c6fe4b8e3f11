# Tab completion in fish. The programs work out the answers.
function __muster_answers
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    $words[1] --complete $words[2..] "$word" 2>/dev/null | string match -r '.+'
end
for program in muster musterd muster-worker
    complete -c $program -f -n '__muster_answers >/dev/null' -a '(__muster_answers)'
end

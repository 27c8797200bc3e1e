#!/bin/sh
# without-rank-3.sh RANK_VARIABLE FOLDER PROGRAM runs the program as ranks 0 to 2 of four, and leaves
# its standard error in FOLDER/saidRANK.
rank=$(printenv "$1")
cd "$2" || exit

# together STEP returns when all four ranks have reached it.
together() {
  touch "$1$rank"
  until [ -e "$1"0 ] && [ -e "$1"1 ] && [ -e "$1"2 ] && [ -e "$1"3 ]; do sleep 0.1; done
}

together started # so that a slow launcher makes no other rank late
[ "$rank" = 3 ] || "$3" 2>"said$rank"
together ended # since a launcher kills the job when one rank exits
exit 1

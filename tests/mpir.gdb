# What a parallel debugger does to a launcher. The casts spare it the launcher's debugging information.
set language c
set breakpoint pending on
set startup-with-shell off
tbreak __libc_start_main
run
set language c
set var *(int *)&MPIR_being_debugged = 1
break MPIR_Breakpoint
continue
set language c
printf "state %d\n", *(int *)&MPIR_debug_state
set $rank = 0
while $rank < *(int *)&MPIR_proctable_size
  set $entry = *(char ***)&MPIR_proctable + 3 * $rank
  printf "table: rank %d is %s %s %d\n", $rank, $entry[0], $entry[1], *(int *)($entry + 2)
  set $rank++
end
# Ranks that were not held would finish meanwhile.
shell sleep 1; echo continuing
delete
continue

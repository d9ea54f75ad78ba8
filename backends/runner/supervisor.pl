# Runs a job's program for the wrapper, where the node has perl: supervisor RUN COMMAND...
#
# It writes the program's pid to RUN/process. At the end it adds to that file's name how the program ended
# and what it used, which works on a full disk. A shell could not tell signal N from exit code 128+N.
# A program that runs for more than a few seconds is measured, now and then, into RUN/usage.
#
# The program leads its own process group, so that its `kill 0` does not reach the wrapper. Some schedulers
# signal only the wrapper's group, so a guard process, in a third group, makes up the difference.
# It loads no module, since each would slow every short job.

($run, @command) = @ARGV;
@signals = qw(HUP INT QUIT TERM USR1 USR2 XCPU);
$SIG{$_} = sub {} for @signals, "PIPE";
$supervisor = $$;
$started = time;

sub slurp { local $/; open(my $file, "<", $_[0]) or return ""; <$file> }
sub readable { vec(my $bits, fileno $_[0], 1) = 1; select($bits, undef, undef, $_[1]) > 0 }
sub larger { $_[0] > $_[1] ? $_[0] : $_[1] }

sub family {
    my $pid = shift;
    opendir(my $threads, "/proc/$pid/task") or return;
    $pid, map { family($_) } map { split " ", slurp("/proc/$pid/task/$_/children") } grep { /\d/ } readdir $threads;
}

# KiB that the program and its descendants use now. Pages that they share count once.
sub memory {
    my $kib = 0;
    slurp("/proc/$_/smaps_rollup") =~ /^Pss: *(\d+)/m and $kib += $1 for family($program);
    $kib;
}

# Write RUN/usage. glidein/activity.py has its fields and rules. Linux counts CPU time in hundredths.
sub report {
    my ($cpu, $moved, $written, $remote, $streams) = (0, 0, 0, 0, "");
    my @family = family($program) or return;
    for my $pid (@family) {
        my ($name, $fields) = slurp("/proc/$pid/stat") =~ /\((.*)\) (.*)/s or next;
        $cpu += $_ / 100 for (split " ", $fields)[11 .. 14];
        $moved += $_ for slurp("/proc/$pid/io") =~ /^[rw]char: (\d+)/mg;
        $remote = 1 if $name =~ /^(srun|pbsdsh|blaunch|qrsh|ssh|docker)$/;
    }
    for my $name (qw(stdout stderr)) {
        my ($size, $time) = (stat "$run/$name")[7, 9] or next;
        $written += $size;
        $streams .= ",$name=$size,${name}_age=" . larger(time - $time, 0);
    }
    my ($seconds, $used) = ($age - $last{age}, $cpu >= $last{cpu} ? $cpu - $last{cpu} : $cpu);
    my $works = $used >= $seconds / 100 || abs($moved - $last{moved}) >= 65536 * $seconds;
    $quiet = $works || $stopped || $written != $last{written} ? 0 : $quiet + $seconds;
    %last = (age => $age, cpu => $cpu, moved => $moved, written => $written);
    open(my $file, ">", "$run/usage.new") or return;
    printf $file "at=%d,age=%d,cpu=%.2f,cores=%.2f,memory=%d,quiet=%d,remote=%d%s\n",
        time, $age, $total += $used, $used / $seconds, $memory + 1023 >> 10, $quiet, $remote, $streams;
    close $file and rename "$run/usage.new", "$run/usage";
}

# The peak of its largest process, by getrusage. That call's number goes by the processor in perl's ELF header.
sub peak {
    open(my $perl, "<", "/proc/self/exe") or return 0;
    read $perl, my $header, 20;
    my $call = { 21 => 77, 62 => 98, 183 => 165, 243 => 165 }->{ unpack "x18 S", $header } or return 0;
    syscall($call, -1, my $usage = "\0" x 144);
    unpack "x32 l!", $usage;
}

sub disk {
    open(my $du, "-|", "sh", "-c", 'du -sk "$0" 2>/dev/null', "$run/work/") or return 1;
    larger(1, readline($du) + ((-s "$run/stdout") + (-s "$run/stderr") >> 10));
}

defined($program = fork) or exit;
$program or setpgrp, exec(@command), exit 127;
setpgrp $program, $program;
open(PROCESS, ">", "$run/process") and print(PROCESS "$program\n"), close PROCESS;

pipe ALIVE, LIFELINE;
pipe HEARD, HEARS;
pipe PEAKS, MEASURED;
$SIG{$_} = sub { syswrite HEARS, 1 } for @signals;    # for the guard, from its first moment
defined($guard = fork) or kill(KILL => -$program), exit;
unless ($guard) {
    setpgrp;
    close LIFELINE;
    for ($age = 1; !readable(ALIVE, 1); $age++) {
        $stopped = slurp("/proc/$supervisor/stat") =~ /\) T /;
        kill $stopped ? "STOP" : "CONT", -$program if $stopped != $was_stopped;
        $was_stopped = $stopped;
        $memory = larger($memory, memory()) if $age < 30 || $age % 5 == 0;
        report() if $age =~ /^(4|8|16)$/ || $age % 32 == 0;
        $disk = larger($disk, disk()) unless $age & ($age - 1);    # ever more seldom: it may be on Lustre
    }
    kill KILL => -$program;
    syswrite MEASURED, "$memory,$disk";
    exit;
}
close MEASURED;

# A signal that missed the guard missed the program too.
$SIG{$_} = sub { readable(HEARD, 0.5) ? sysread(HEARD, $_, 1) : kill $_[0], -$program } for @signals;
1 until waitpid($program, 0) == $program;
$ending = $? & 127 ? "signal=" . ($? & 127) : "exit=" . ($? >> 8);
$ending .= sprintf ",user=%s,system=%s,at=%d", (times)[2, 3], time;
$peak = time > $started && peak();
close LIFELINE;
($memory, $disk) = split /,/, readline PEAKS;
waitpid $guard, 0;
if ($disk) {    # it ran for a second or more
    $ending .= sprintf ",memory=%d,disk=%d", larger($memory, $peak) + 1023 >> 10, larger($disk, disk());
}
rename "$run/process", "$run/process,$ending";

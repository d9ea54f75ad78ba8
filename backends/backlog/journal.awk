# Brings a backlog's journal up to date, and chooses the attempts that may go to the scheduler now.
#
# The input is the journal, and then what has been added since:
#   job TAG SUBMISSION NUMBER PRIORITY BATCH PAUSE LIMITS PARENTS STATE WHERE
#       PAUSE     the failures, with no success, after which nothing more of BATCH starts; 0 is never
#       LIMITS    NAME:AMOUNT:MOST,... One whose NAME starts with `i` counts only jobs that have not started
#       PARENTS   TAG,... of the attempts that must have succeeded
#       STATE     waiting, sent, started, stopped, ok, failed, refused or gone
#       WHERE     PART:POSITION:COUNT of the array that took it from the backlog
#   batch BATCH SUCCESSES FAILURES
#   sent TAG WHERE, refused TAG WHERE
#   EVENT,TAG    where EVENT is one of `events`
# A dash stands for an empty field.
#
# With `journal` set to a path, the new journal goes there, and the output is for dispatch.sh:
#   flag NAME, outstanding COUNT, and submit SUBMISSION TAG...
# Otherwise the output is a line "backlog-job SUBMISSION NUMBER STATE WHERE" for each that is in our hands.

BEGIN { kinds = split("started stopped again ok failed gone forget", events, " ") }

$1 == "job" && NF == 11 && !($2 in state) {
    tags[++count] = $2
    fixed[$2] = $1 " " $2 " " $3 " " $4 " " $5 " " $6 " " $7 " " $8 " " $9
    submission[$2] = $3; number[$2] = $4; priority[$2] = $5 + 0; batch[$2] = $6; pause[$2] = $7 + 0
    limits[$2] = $8; parents[$2] = $9; state[$2] = $10; where[$2] = $11
}
$1 == "batch" { successes[$2] = $3; failures[$2] = $4 }
($1 == "sent" || $1 == "refused") && ($2 in state) && state[$2] == "waiting" { state[$2] = $1; where[$2] = $3 }
NF == 1 && split($1, words, ",") == 2 { happened[words[1], words[2]] = 1; touched[words[2]] = 1 }

function is_over(tag) { return state[tag] ~ /^(ok|failed|gone|forget)$/ }

function apply(tag, event) {
    if (event == "forget" || !is_over(tag)) {
        successes[batch[tag]] += event == "ok"
        failures[batch[tag]] += event == "failed"
        state[tag] = event == "again" ? "waiting" : event
        if (event == "again") where[tag] = "-"
    }
}

function is_paused(tag) {
    return pause[tag] && !successes[batch[tag]] && failures[batch[tag]] >= pause[tag]
}

# "" if all its parents have succeeded.
function hindrance(tag,    list, n, found) {
    if (is_paused(tag)) return "paused"
    for (n = parents[tag] == "-" ? 0 : split(parents[tag], list, ","); n; n--) {
        if (!(list[n] in state) || state[list[n]] != "ok") found = "blocked"
        if ((list[n] in state) && state[list[n]] == "failed") return "doomed"
    }
    return found
}

function use(tag,    list, n, limit) {
    for (n = limits[tag] == "-" ? 0 : split(limits[tag], list, ","); n; n--) {
        split(list[n], limit, ":")
        if (state[tag] != "started" || limit[1] !~ /^i/) used[limit[1]] += limit[2]
    }
}

function has_room(tag,    list, n, limit) {
    for (n = limits[tag] == "-" ? 0 : split(limits[tag], list, ","); n; n--) {
        split(list[n], limit, ":")
        if (used[limit[1]] + limit[2] > limit[3] + 0) {
            if (limit[1] ~ /^i/) flags["idle"] = 1
            if (limit[1] == "i") window = limit[3] / limit[2]
            return 0
        }
    }
    return 1
}

function list_jobs(    n, tag, said) {
    for (n = 1; n <= count; n++) {
        tag = tags[n]
        said = state[tag] == "waiting" ? hindrance(tag) : ""
        if (state[tag] == "waiting" || (where[tag] != "-" && state[tag] ~ /^(sent|started|refused|gone)$/))
            print "backlog-job", submission[tag], number[tag], said ? said : state[tag], where[tag]
    }
}

function write_journal(    n, tag, name, live) {
    printf "" >journal
    for (n = 1; n <= count; n++) {
        tag = tags[n]
        if (state[tag] == "forget") continue
        print fixed[tag], state[tag], where[tag] >journal
        live[batch[tag]] = 1
        if (state[tag] == "sent" || state[tag] == "started") { use(tag); outstanding++ }
        if (is_paused(tag)) flags["paused." batch[tag]] = 1
        if (state[tag] != "waiting") continue
        flags["waiting"] = 1
        if (!hindrance(tag)) { ready[++readies] = tag; levels[priority[tag]] = 1 }
    }
    for (name in live) print "batch", name, successes[name] + 0, failures[name] + 0 >journal
    if (close(journal)) exit 1
}

# The highest priority first, and otherwise in order.
function choose(    level, top, n, tag, names, lines, listed, chosen) {
    for (;;) {
        top = ""
        for (level in levels) if (top == "" || level + 0 > top + 0) top = level
        if (top == "") break
        delete levels[top]
        for (n = 1; n <= readies; n++) {
            tag = ready[n]
            if (priority[tag] != top + 0 || !has_room(tag)) continue
            use(tag)
            chosen++
            if (!(submission[tag] in lines)) names[++listed] = submission[tag]
            lines[submission[tag]] = lines[submission[tag]] " " tag
        }
    }
    # While the scheduler has plenty, wait for room for a good array.
    for (n = 1; n <= listed && 2 * chosen >= window; n++) print "submit", names[n] lines[names[n]]
}

END {
    for (tag in touched)
        for (kind = 1; kind <= kinds; kind++)
            if ((tag in state) && ((events[kind], tag) in happened)) apply(tag, events[kind])
    if (!journal) { list_jobs(); exit }
    write_journal()
    print "outstanding", outstanding + 0
    choose()
    for (name in flags) print "flag", name
}

"""The web page says what the manager knows, or that it cannot tell, and its buttons do what they say."""

# ruff: noqa: F811

import contextlib
import re
import signal
import subprocess
from urllib.parse import urlsplit

import psutil

from tests.e2e.web_user import HELD, grid, invitation, page, show, submit, tab  # noqa: F401
from tests.researcher import until
from tests.testbeds.browser import expect, see


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def agree(page, question, name):
    see(dialog := page.get_by_role("dialog"), question)
    button(dialog, name).click()


def held(grid, count, name="held"):
    ads = [HELD | {"JobBatchName": name, "Requirements": False}, *[{}] * (count - 1)]
    return grid.client.submit_ads(ads)["cluster"]


def states(grid, batch):
    return [ad["GridState"] for ad in grid.jobs(batch)]


def is_within(inner, outer):
    inner, (x, y, width, height) = inner.bounding_box(), outer
    return x <= inner["x"] <= x + width - inner["width"] and y <= inner["y"] <= y + height - inner["height"]


def test_causes_are_told_apart_counted_filtered_and_retried_by_a_button(grid, page):
    script = f"""
        n=${{1#seed}}; [ $n = 0 ] && exit
        if [ -e {grid.folder}/edited ]; then echo "TypeError: anew"
        elif [ $n -lt 5 ]; then echo "ZeroDivisionError: row $n of $PWD/in"
        else echo "KeyError: $(echo abcde | cut -c $((n - 4)))"; fi >&2; exit 1"""
    batch = submit(grid, script, 10, PauseAfterFailures=0)
    grid.client.wait([str(batch)])
    causes, rows = page.locator(".cause .filter"), page.locator("a.row")
    show(page, f"jobs?batch={batch}")
    see(causes.first, re.compile(r"4 failed\s*exit code 1: ZeroDivisionError: row 1 of"))
    page.get_by_role("link", name="2 more causes, of 2 jobs").click()
    see(causes.locator(".badge"), ["4 failed", *["1 failed"] * 5])
    page.get_by_label("Search").fill("keyerror")
    see(rows, [f"{batch}.{n}" for n in range(5, 10)])

    show(page, f"jobs?batch={batch}&job={batch}.1&tab=stderr")
    see(page.get_by_role("log"), "ZeroDivisionError")
    causes.first.click()
    see(rows, [f"{batch}.{n}" for n in range(1, 5)])
    grid.write("edited", "")
    button(page.locator(".causes"), "Run again").click()
    agree(page, f"grid retry {batch} --cause", "Run again")
    see(page.locator("#toast"), "4 jobs queued again.")
    see(causes.first, re.compile(r"4 failed\s*exit code 1: TypeError: anew"))
    see(page.get_by_role("log"), ["TypeError: anew"])

    for _ in range(6):  # more than `grid q` lists
        grid.client.wait([str(submit(grid, script.replace("= 0", "= x")))])
    show(page, "jobs")
    see(causes.first, re.compile(r"10 failed\s*exit code 1: TypeError"))


def test_a_field_follows_the_address_and_a_page_that_empties_gives_way(grid, page):
    batch, rows, field = held(grid, 102), page.locator("a.row"), page.get_by_label("Constraint")
    show(page, f"jobs?batch={batch}&state=held")
    field.fill("ProcId < 3")
    expect(page.locator(".centre").get_by_text("Not applied").last).to_be_visible()
    field.press("Enter")
    expect(rows).to_have_count(3)
    page.go_back()
    expect(rows).to_have_count(100)
    expect(field).to_have_value("")

    button(page, "Next").click()
    see(rows, [f"{batch}.100", f"{batch}.101"])
    grid.client.act("remove", [f"{batch}.100", f"{batch}.101"])
    expect(rows).to_have_count(100)
    grid.client.act("remove", [str(batch)])


def test_a_question_names_what_will_go(grid, page):
    batch, toast = held(grid, 9, "nine"), page.locator("#toast")
    show(page, f"jobs?batch={batch}&where=ProcId>4&job={batch}.5")
    page.get_by_label(f"Select {batch}.6").check()
    page.keyboard.press("d")
    agree(page, f"Remove job {batch}.6 of batch {batch} (nine)?", "Cancel")
    button(page, "Remove these").click()
    agree(page, f"Remove 4 jobs of batch {batch} (nine)?", "Remove")
    see(toast, f"Removed 4 jobs of batch {batch} (nine).")
    assert states(grid, batch) == ["held"] * 5 + ["removed"] * 4
    page.keyboard.press("d")
    see(toast, "There is nothing to remove. Left as they are: 1 removed.")

    show(page, f"jobs?batch={batch}&job={batch}.0")
    see(page.locator(".panel header"), f"{batch}.0held")
    button(page.locator(".strip"), "Release").dblclick(delay=100)
    see(page.locator(".panel header"), "idle")
    see(toast, f"Released job {batch}.0")
    grid.client.act("remove", [str(batch)])


def test_an_action_whose_order_or_reply_is_lost_reports_what_happened(grid, page):
    def lose_reply(route):
        route.fetch()
        route.abort()

    batch, toast = held(grid, 1), page.locator("#toast")
    show(page, f"jobs?job={batch}.0")
    for fault, said, state in (
        (lambda route: route.abort(), "nothing was changed", "held"),
        (lose_reply, f"Released job {batch}.0", "idle"),
    ):
        page.route("**/page/actions", fault, times=1)
        button(page.locator(".strip"), "Release").click()
        see(toast, said)
        assert states(grid, batch) == [state]
    grid.client.act("remove", [str(batch)])


def test_a_running_job_its_long_output_and_what_it_leaves_when_stopped(grid, page):
    seq = "seq -f %099g"  # more text than the page keeps, in few lines, as each costs the browser
    script = f"{seq} 3500; echo trouble >&2; gate more; {seq} 3501 5300; sleep 1; echo end; gate never"
    batch, log, panel = submit(grid, script), page.get_by_role("log"), page.get_by_role("complementary")
    show(page, f"jobs?job={batch}.0&tab=stdout")
    page.wait_for_function("() => document.querySelector('[role=log]').textContent.endsWith('3500\\n')")
    first = log.evaluate("log => (log.scrollTop = 100, log.textContent.slice(0, 200))")
    grid.write("more", "")
    expect(button(page, "Newer output")).to_be_visible()
    assert log.evaluate("log => [log.scrollTop, log.textContent.slice(0, 200)]") == [100, first]
    button(page, "Newer output").click()
    page.wait_for_function("() => document.querySelector('[role=log]').textContent.endsWith('end\\n')")

    panel.get_by_role("link", name="Errors", exact=True).click()
    page.keyboard.press("h")
    agree(page, "A running job is stopped", "Cancel")
    assert states(grid, batch) == ["running"]
    button(panel, "Remove").click()
    agree(page, "the files that it has made are lost", "Remove")
    see(panel.locator("header .badge"), ["removed"])
    see(log, ["trouble"])
    see(page.locator(f"tr[data-id='{batch}.0'] .time"), re.compile("[1-9]"))


def test_streams_that_share_a_file_stay_at_the_site_or_have_not_begun(grid, page):
    def errors(**attributes):
        ad = grid.client.template("/bin/sh", ["-c", "echo said; echo cried >&2"], False) | attributes
        batch = grid.client.submit_ads([ad | {"Iwd": str(grid.folder)}])["cluster"]
        grid.client.wait([str(batch)])
        show(page, f"jobs?job={batch}.0&tab=stderr")
        return page.locator(".output")

    see(errors(Out="both", Err="both"), re.compile(r"share one file.*said\s+cried"))
    see(errors(Err="own", JobUniverse=12), "cried")
    see(errors(Err="there", TransferErr=False), "The job writes it to there at local")
    see(errors(Err="later", JobStatus=5), "It has not run.")


def test_a_dag_with_a_script_and_a_job_that_fail_and_many_nodes(grid, page):
    grid.write("pre", "#!/bin/sh\necho 'no licence' >&2; exit 2\n", 0o755)
    grid.write("two.sub", "shell = echo job $(Process) >&2; exit $(Process)\nerror = e.$(Process)\nqueue 2\n")
    grid.write("held.sub", "shell = exit 1\nhold = true\nqueue\n")
    grid.write("idle.sub", "shell = true\nrequirements = false\nqueue\n")
    chain = [f"JOB n{n} idle.sub" for n in range(210)] + [f"PARENT n{n} CHILD n{n + 1}" for n in range(209)]
    others = ["JOB script two.sub", "SCRIPT PRE script pre", "JOB two two.sub", "JOB late held.sub"]
    file = grid.write("many.dag", "\n".join([*chain, *others]))
    dag = grid.client.dags.submit(file, directory=grid.folder, environment={})["id"]
    chips, panel = page.get_by_role("navigation", name="States"), page.get_by_role("complementary")
    show(page, f"dags?dag={dag}")
    see(chips, re.compile("Failed2.*Held1"))
    page.locator("a.row", has_text="script").click()
    see(panel.locator(".reasons"), re.compile("its PRE script failed: exit code 2.*no licence"))
    page.locator("a.row", has_text="two").click()
    see(panel.locator("h2"), ["Node two"])
    panel.get_by_role("link", name="Errors", exact=True).click()
    see(page.get_by_role("log"), ["job 1"])
    page.keyboard.press("Escape")
    button(page, "Next").click()
    see(page.locator("a.row").last, ["n209"])

    canvas, late = page.locator(".canvas"), page.locator(".canvas [data-node=late]")
    canvas.evaluate("canvas => canvas.scrollTo(1e6, 1e6)")
    button(page.locator(".centre > header"), "Release").click()
    expect(late).to_have_attribute("data-tone", "failed")
    assert is_within(late, canvas.bounding_box().values())
    assert late.locator("text").bounding_box()["height"] > 10

    button(page.locator(".centre > header"), "Hold").click()
    agree(page, f"Hold DAG {dag} (many.dag) and 1 job of its nodes?", "Hold")
    see(page.locator(".entry[aria-current] .caption span"), ["3 failed", "210 held"])
    see(chips, "Running0Idle0Held210")
    grid.client.act("remove", [str(dag)])


def test_a_phone_reaches_every_view_and_button_and_a_laptop_tells_a_sweeps_jobs_apart(grid, page):
    arguments = "--data /home/me/studies/large/inputs.csv --seed {} --method bootstrap"
    batch = grid.client.submit_ads([HELD | {"Arguments": arguments.format(n)} for n in range(3)])["cluster"]
    size = page.viewport_size
    try:
        page.set_viewport_size({"width": 1280, "height": 720})
        show(page, f"jobs?batch={batch}&job={batch}.0")
        see(page.locator(".panel header .badge"), ["held"])
        see(page.locator("td.mono"), [f"… --seed {n} …" for n in range(3)])
        for cell in (page.locator(".panel h2"), page.locator("td.mono").first):
            assert cell.evaluate("cell => cell.scrollWidth <= cell.clientWidth")
        page.set_viewport_size({"width": 360, "height": 640})
        assert is_within(button(page.locator(".strip"), "Remove"), (0, 0, 360, 640))
        page.keyboard.press("Escape")
        page.get_by_label("Select this page").check()
        for control in page.locator("#views a, .centre > header button, footer button").all():
            assert is_within(control, (0, 0, 360, 640)), control.text_content()
    finally:
        page.set_viewport_size(size)
        grid.client.act("remove", [str(batch)])


def test_a_manager_that_is_stopped_is_not_live(grid, page):
    batch, manager = held(grid, 1), psutil.Process(grid.manager()["pid"])
    see(page.locator("a.row").first, f"{batch}.0")
    manager.send_signal(signal.SIGSTOP)
    try:
        see(page.locator("#connection"), "No answer")
        see(page.get_by_role("alert"), "What you see is as of")
    finally:
        manager.send_signal(signal.SIGCONT)
    grid.client.act("remove", [str(batch)])
    see(page.locator(f"tr[data-id='{batch}.0']"), "removed")
    see(page.locator("#connection"), "Live")


@contextlib.contextmanager
def tunnel(relay, near, far):
    options = ["-F", relay.ssh_config, "-o", "BatchMode=yes", "-o", "ExitOnForwardFailure=yes"]
    forward = f"127.0.0.1:{near}:127.0.0.1:{far}"
    with subprocess.Popen(
        ["ssh", *options, "-N", "-L", forward, relay.alias], stdin=subprocess.DEVNULL
    ) as ssh:
        try:
            until(lambda: any(c.status == "LISTEN" for c in psutil.Process(ssh.pid).net_connections()))
            yield ssh
        finally:
            ssh.kill()


def test_a_tunnel_that_stalls_and_then_drops(grid, tab, make_sshd, make_relay):
    relay, (url, code), batch = make_relay(make_sshd()), invitation(grid), held(grid, 2)
    ports = relay.reserve_ports()[0], urlsplit(url).port
    with tab.context.new_page() as page:
        connection, toast = page.locator("#connection"), page.locator("#toast")
        with tunnel(relay, *ports) as ssh:
            page.goto(f"http://127.0.0.1:{ports[0]}/enter#code={code}", wait_until="commit")
            see(connection, "Live")
            show(page, f"jobs?batch={batch}")
            button(page, "Remove all").click()
            see(page.get_by_role("dialog"), f"Remove jobs {batch}.0, {batch}.1")
            relay.black_hole()
            agree(page, "Remove", "Remove")
            see(connection, "No answer")
            see(toast, "it is not known yet whether this was done")
            relay.cut()
            ssh.wait()
        relay.restore()
        grid.client.act("release", [f"{batch}.1"])
        with tunnel(relay, *ports):
            see(toast, "nothing was changed")
            see(connection, "Live")
            see(page.locator("td.state"), ["held", "idle"])
    grid.client.act("remove", [str(batch)])


def test_parameters_kept_files_and_whether_it_is_safe_to_close(grid, page):
    grid.configure("far", f'batch = "fork"\nworkdir = "{grid.root}/far"\noutput_size = "1MB"')
    script = f"until [ -e {grid.folder}/finish ]; do sleep 0.2; done; head -c 2000000 /dev/zero >field"
    grid.write("kept.sub", f"shell = {script}\nqueue alpha in (0.5, 8)\n")
    batch = grid.json("submit", "kept.sub", "--site", "far")["cluster"]
    show(page, f"jobs?batch={batch}&q=alpha=8")
    see(page.locator("td.mono").first, ["alpha=8"])
    see(page.locator(".notes"), "Safe to close")
    grid.write("finish", "")
    see(page.locator(".notes"), f"in 2 files kept at far (field); grid fetch {batch} brings them home")

    show(page, "sites")
    see(page.get_by_role("table", name="Kept"), f"grid fetch {batch}")


def test_an_outage_at_a_site_with_no_jobs_and_then_at_one_with_a_glidein(grid, page, make_cluster):
    cluster = make_cluster("fork")
    grid.add_site("north", cluster)
    north, slots = page.locator("tr[data-id=north] td"), page.get_by_role("table", name="Slots")
    show(page, "sites")
    see(north.nth(1), ["ready"])
    cluster.sshd.kill()
    see(north.nth(1), ["unreachable"])
    cluster.sshd.start()
    grid.client.probe_site("north")
    see(north.nth(1), ["ready"])

    (glidein,) = grid.client.start_glideins("north", cpus=2)
    until(lambda: any(slot["Site"] == "north" for slot in grid.client.slots()))
    batch = submit(grid, "sleep 600", 2, GridSite="north")
    show(page, 'sites?where=State == "Claimed"')
    see(slots.get_by_role("link"), [f"{batch}.0", f"{batch}.1"])
    assert len(grid("status", "--constraint", 'State == "Claimed"').stdout.splitlines()) == 3
    for place, jobs in ((4, "–"), (6, "2")):  # noqa: RUF001
        see(north.nth(place), [jobs])
    cluster.sshd.kill()
    said = f"The slots of {glidein['name']} are not known"
    see(page.locator("main"), said)
    assert said in grid("status").stderr

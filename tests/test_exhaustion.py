"""A program that has used up its descriptors still follows a change of policy."""

from test_reloading import NEW, OLD, Program, rewrite

from lab import Deployment, Lab, policy

LIMIT = "(lambda resource: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))(__import__('resource'))"


def test_a_program_with_no_descriptor_free_takes_a_new_policy(lab: Lab) -> None:
    deployment = Deployment(lab, policy(lab, OLD))
    deployment.serve(lab.cdn)
    program = Program(lab, deployment)
    opened = program.ask("os.open('/run/cdn/new', 0)")
    assert program.ask(f"len(os.pread({opened}, 99, 0))") == "9"
    program.ask(LIMIT)
    program.ask("__import__('time').sleep(0.2)")
    for rules in [OLD + "- { path: /run/cdn/other, owner: cdn }\n", NEW]:
        assert program.ask("[os.dup(0) for _ in range(64)]") == "Too many open files"
        rewrite(deployment, policy(lab, rules), lab.cdn)
    assert program.ask(f"len(os.pread({opened}, 99, 0))") == "Bad file descriptor"
    assert program.end()[0] == 0

# gdb -x scripts/spin.gdb --args spin ...

# Spin traps system calls and guarded pages by these.
handle SIGSYS SIGSEGV nostop noprint pass

# gdb keeps SIGTRAP for itself, and backs up over the `int3`. So one from a summary's breakpoint is handed on.
catch signal SIGTRAP
condition $bpnum $_siginfo.si_code == 128
commands
  silent
  set var $pc = $pc + 1
  signal SIGTRAP
end

python
class Guest(gdb.Command):
    """Loads the symbols of the files that Spin has mapped for the program."""

    def invoke(self, *_):
        for line in open(f"/proc/{gdb.selected_inferior().pid}/maps"):
            places, _, offset, _, _, *path = line.split(None, 5)
            start, path = int(places.split("-")[0], 16), "".join(path).strip()
            if start < 1 << 44 and int(offset, 16) == 0 and path.startswith("/"):
                with open(path, "rb") as file:
                    header = file.read(18)
                if header.startswith(b"\x7fELF"):
                    is_movable = header[16] == 3
                    gdb.execute(f'add-symbol-file "{path}" -o {start if is_movable else 0}', to_string=True)

Guest("guest", gdb.COMMAND_FILES)
end

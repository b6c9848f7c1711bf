//! Real dumps and restores of `clone.c`. They need root.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use criu_glue::{Criu, Image, RootFile, Twin};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(20);
const WWW_DATA: u32 = 33;

static CRIU: LazyLock<Criu> = LazyLock::new(|| Criu::find().unwrap_or_else(|error| panic!("{error}")));

/// A waiting clone, and a directory with its program and the file that it has mapped.
struct Waiting {
    dir: TempDir,
    process: Child,
}

impl Waiting {
    fn start(uid: u32) -> Waiting {
        let dir = TempDir::new().unwrap();
        let (program, data) = (dir.path().join("clone"), dir.path().join("data"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clone.c");
        assert!(Command::new("cc").args([source, "-o"]).arg(&program).status().unwrap().success());
        fs::write(&data, [b'F'; 8192]).unwrap();
        let mut process =
            Command::new(program).arg(data).arg(uid.to_string()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(io::read_to_string(process.stdout.take().unwrap()).unwrap(), "ready\n");
        Waiting { dir, process }
    }

    /// Dumps it, and keeps its files as a peer would: under other names, and with nothing at the old ones.
    fn ship(self) -> Shipment {
        let checkpoint = CRIU.dump(self.process.id() as i32).unwrap();
        let store = TempDir::new().unwrap();
        let files = checkpoint.files.into_iter().enumerate().map(|(index, mut mapped)| {
            let content = store.path().join(index.to_string());
            io::copy(&mut mapped.file, &mut File::create(&content).unwrap()).unwrap();
            RootFile { path: mapped.path, mode: mapped.mode, content }
        });
        Shipment { images: checkpoint.images, files: files.collect(), store }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

struct Shipment {
    images: Vec<Image>,
    files: Vec<RootFile>,
    store: TempDir,
}

impl Shipment {
    /// Restores from a thread that then exits, wakes the twin, and checks what it says of itself.
    fn wake(&self) -> (Twin, BufReader<UnixStream>) {
        let dir = TempDir::new().unwrap();
        let socket = dir.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        set_socket_timeout(&listener, Timeout::Recv, Some(PATIENCE)).unwrap();
        let twin =
            thread::scope(|s| s.spawn(|| CRIU.restore(self.images.clone(), &self.files, &socket)).join());
        let twin = twin.unwrap().unwrap();
        twin.signal(libc::SIGUSR1).unwrap();
        let (channel, _) = listener.accept().unwrap();
        channel.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut channel = BufReader::new(channel);
        assert_eq!(line(&mut channel), "gs=L shadow=0 modified=M file=F same-pid=1 clock=1\n");
        (twin, channel)
    }

    fn refusal(&self) -> String {
        let dir = TempDir::new_in(self.store.path()).unwrap();
        let socket = dir.path().join("socket");
        let _listener = UnixListener::bind(&socket).unwrap();
        CRIU.restore(self.images.clone(), &self.files, &socket).unwrap_err().to_string()
    }
}

fn line(reader: &mut impl BufRead) -> String {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    line
}

/// What follows `start` on its line.
fn words<'a>(text: &'a str, start: &str) -> Vec<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(start)).unwrap().split_whitespace().collect()
}

fn proc(pid: i32, name: &str) -> PathBuf {
    format!("/proc/{pid}/{name}").into()
}

fn await_exit(pid: i32) {
    let deadline = Instant::now() + PATIENCE;
    while proc(pid, "").exists() {
        assert!(Instant::now() < deadline, "process {pid} lives on");
        thread::sleep(Duration::from_millis(10));
    }
}

/// A command that runs one test of this file in a process of its own, under `wrapper`.
fn rerun(wrapper: &[&str], test: &str) -> Command {
    let mut command = Command::new(wrapper[0]);
    command.args(&wrapper[1..]).arg(env::current_exe().unwrap()).args(["--exact", test, "--nocapture"]);
    command
}

#[test]
fn a_twin_keeps_its_state_and_handlers() {
    let (twin, mut channel) = Waiting::start(0).ship().wake();
    twin.signal(libc::SIGURG).unwrap();
    assert_eq!(line(&mut channel), format!("signal {} on its stack\n", libc::SIGURG));
    drop(channel);
    await_exit(twin.pid());
}

#[test]
fn a_twin_is_confined_whoever_it_was() {
    let mut users = Vec::new();
    for (twin, _channel) in &[0, WWW_DATA].map(|uid| Waiting::start(uid).ship().wake()) {
        let read = |name| fs::read_to_string(proc(twin.pid(), name)).unwrap();
        let (status, limits) = (read("status"), read("limits"));
        let user: u32 = words(&status, "Uid:")[0].parse().unwrap();
        assert!(user >= 2_000_000_000 && !users.contains(&user), "{status}");
        users.push(user);
        for (field, count) in [("Uid:", 4), ("Gid:", 4), ("Groups:", 1)] {
            assert_eq!(words(&status, field), vec![user.to_string(); count]);
        }
        for set in ["CapInh:", "CapPrm:", "CapEff:", "CapBnd:", "CapAmb:"] {
            assert_eq!(words(&status, set), ["0000000000000000"]);
        }
        assert_eq!([words(&status, "NoNewPrivs:"), words(&status, "Seccomp:")], [["1"], ["2"]]);
        for (limit, value) in [("Max open files", "64"), ("Max core file size", "0")] {
            assert_eq!(words(&limits, limit)[..2], [value, value]);
        }
        assert_eq!(words(&status, "THP_enabled:"), ["0"]);
        assert_eq!([read("cmdline"), read("environ")], ["", ""]);
        assert_eq!(read("oom_score_adj"), "1000\n");
        // The clone chose SCHED_BATCH.
        assert_eq!(read("stat").split(' ').nth(40), Some("0"));
        assert_eq!(fs::metadata(proc(twin.pid(), "mem")).unwrap().uid(), 0);
        assert_eq!(read("net/dev").lines().skip(2).filter(|line| !line.contains("lo:")).count(), 0);
    }
}

#[test]
fn a_twin_is_denied_what_the_same_program_may_do_outside() {
    let clone = Waiting::start(0);
    let outside = Command::new(clone.dir.path().join("clone")).output().unwrap().stdout;
    let outside = String::from_utf8(outside).unwrap();
    assert!(outside.lines().count() > 10 && outside.lines().all(|line| line.ends_with(": 0")), "{outside}");

    let (_twin, mut channel) = clone.ship().wake();
    channel.get_mut().write_all(b"t").unwrap();
    assert_eq!(io::read_to_string(channel).unwrap(), outside.replace(": 0", &format!(": {}", libc::EPERM)));
}

#[test]
fn a_twin_has_only_its_own_files() {
    let shipment = Waiting::start(0).ship();
    let (twin, _channel) = shipment.wake();
    for kind in ["ns/pid", "ns/mnt", "ns/net", "ns/ipc", "ns/uts"] {
        let ours = fs::read_link(Path::new("/proc/self").join(kind)).unwrap();
        assert_ne!(fs::read_link(proc(twin.pid(), kind)).unwrap(), ours);
    }
    let mounts = fs::read_to_string(proc(twin.pid(), "mounts")).unwrap();
    assert!(mounts.lines().all(|mount| mount.contains(" ro,")), "{mounts}");
    let mut mounted: Vec<_> =
        mounts.lines().map(|mount| Path::new(mount.split(' ').nth(1).unwrap())).collect();
    let mut expected = vec![Path::new("/"), Path::new("/spry.sock")];
    expected.extend(shipment.files.iter().map(|file| file.path.as_path()));
    mounted.sort();
    expected.sort();
    assert_eq!(mounted, expected);
}

#[test]
fn mapped_files_may_be_deleted_or_replaced() {
    let clone = Waiting::start(0);
    let path = |name| clone.dir.path().join(name);
    fs::remove_file(path("clone")).unwrap();
    fs::hard_link(path("data"), path("backup")).unwrap();
    fs::write(path("new"), "other content").unwrap();
    fs::rename(path("new"), path("data")).unwrap();
    clone.ship().wake();
}

#[test]
fn dumps_and_restores_run_side_by_side() {
    let shared = Waiting::start(0).ship();
    thread::scope(|scope| {
        for uid in [0, WWW_DATA, 0, WWW_DATA] {
            scope.spawn(move || Waiting::start(uid).ship().wake());
            scope.spawn(|| shared.wake());
        }
    });
}

#[test]
fn it_works_inside_a_hosts_namespaces_where_pids_are_small() {
    let host = ["unshare", "--mount-proc", "--pid", "--net", "--time", "--monotonic=1000", "--kill-child"];
    let output = rerun(&host, "a_twin_is_confined_whoever_it_was").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
}

#[test]
fn a_twin_dies_when_dropped() {
    let (twin, _channel) = Waiting::start(0).ship().wake();
    let pid = twin.pid();
    assert!(proc(pid, "").exists());
    drop(twin);
    assert!(!proc(pid, "").exists());
}

#[test]
fn a_twin_dies_with_its_holder() {
    if env::var_os("HOLD_A_TWIN").is_some() {
        let (twin, _channel) = Waiting::start(0).ship().wake();
        // Stopped, it cannot exit merely because its channel closes.
        twin.signal(libc::SIGSTOP).unwrap();
        eprintln!("{}", twin.pid());
        io::stdin().read_to_end(&mut Vec::new()).unwrap();
        return;
    }
    let mut holder = rerun(&["env", "HOLD_A_TWIN=1"], "a_twin_dies_with_its_holder");
    let mut holder =
        holder.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let pid = line(&mut BufReader::new(holder.stderr.take().unwrap())).trim().parse().unwrap();
    assert!(proc(pid, "").exists());
    holder.kill().unwrap();
    holder.wait().unwrap();
    await_exit(pid);
}

#[test]
fn a_bad_checkpoint_is_refused_with_its_cause() {
    let mut shipment = Waiting::start(0).ship();
    for name in ["../core-1.img", "/core-1.img", "remap-fpath.img", "criu.kdat"] {
        shipment.images.push(Image { name: name.into(), bytes: Vec::new() });
        assert_eq!(shipment.refusal(), format!("bad checkpoint: unexpected image {name:?}"));
        shipment.images.pop();
    }
    for path in ["/lib/../../escape", "relative"] {
        shipment.files.push(RootFile { path: path.into(), ..shipment.files[0].clone() });
        assert!(shipment.refusal().contains("absolute and free of `..`"));
        shipment.files.pop();
    }
    fs::write(&shipment.files[0].content, "wrong").unwrap();
    let refusal = shipment.refusal();
    assert!(refusal.starts_with("CRIU could not restore") && refusal.contains("bad size 5"), "{refusal}");
    shipment.files.pop();
    assert!(shipment.refusal().ends_with("is missing"));
    shipment.images.iter_mut().for_each(|image| image.bytes.truncate(10));
    assert_eq!(shipment.refusal(), "bad checkpoint: pstree.img is cut short");
}

#[test]
fn a_failed_dump_quotes_criu_and_kills_the_process() {
    let mut follower =
        Command::new("sleep").arg("20").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let error = CRIU.dump(follower.id() as i32).unwrap_err().to_string();
    assert!(!follower.wait().unwrap().success());
    assert!(error.starts_with("CRIU could not dump") && error.contains("session leader"), "{error}");
}

#[test]
fn an_unusable_criu_comes_with_a_remedy() {
    for (program, cause) in [
        ("/no/such/criu", "cannot run"),
        ("/bin/false", "cannot run"),
        ("/bin/true", "is not version 4.1 or later"),
    ] {
        let error = Criu::at(program.as_ref()).unwrap_err().to_string();
        assert!(error.contains(program) && error.contains(cause) && error.contains("`make criu`"), "{error}");
    }
}

//! Two domains on loopback: `cdn`, which is home, and `customer`.

use std::fs::{self, File};
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use channel::SecretKey;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use wire::local::{Socket, call::Op};

use crate::fake::{Answer, DONE, HELLO, Process, call};

pub const PATIENCE: Duration = Duration::from_secs(60);

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn holds(bytes: &[u8], text: &[u8]) -> bool {
    // SAFETY: each pointer comes with its own slice's length.
    !unsafe { libc::memmem(bytes.as_ptr().cast(), bytes.len(), text.as_ptr().cast(), text.len()) }.is_null()
}

pub fn spry() -> Command {
    Command::new(env!("CARGO_BIN_EXE_spry"))
}

/// A loopback address that no other test uses, in this run or in one beside it.
fn unused_address() -> String {
    static PORT: AtomicU16 = AtomicU16::new(7400);
    let [_, a, b, c] = std::process::id().to_be_bytes();
    format!("127.{}.{b}.{c}:{}", a + 1, PORT.fetch_add(1, Ordering::Relaxed))
}

pub struct World {
    dir: TempDir,
    /// Both domains' policy, until a test gives one of them another.
    pub policy: String,
    /// A server that only the customer may call.
    server: TcpListener,
}

impl World {
    /// Home dials the customer.
    pub fn new() -> Self {
        Self::with_address_for("customer")
    }

    pub fn with_address_for(listener: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        server.set_nonblocking(true).unwrap();
        let entry = |name: &str| {
            let key = SecretKey::generate();
            fs::write(dir.path().join(format!("{name}.key")), &*key.reveal()).unwrap();
            let address =
                if name == listener { format!(", address: \"{}\"", unused_address()) } else { "".into() };
            format!("{name}: {{ key: \"{}\"{address} }}", key.public())
        };
        let (cdn, customer, root) = (entry("cdn"), entry("customer"), dir.path().display());
        let policy = format!(
            "version: 1\nhome: cdn\ndomains:\n  {cdn}\n  {customer}\n\
             secrets:\n  token: {{ owner: customer, visits: process }}\n\
             resources:\n\
             - {{ path: {root}/token, owner: customer, secret: token }}\n\
             - {{ path: {root}/page, owner: cdn }}\n\
             - {{ connect: \"{}\", owner: customer, access: migrate, write: true }}\n",
            server.local_addr().unwrap()
        );
        fs::write(dir.path().join("token"), "0123456789").unwrap();
        fs::write(dir.path().join("page"), "abcdefghij").unwrap();
        Self { dir, policy, server }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The policy, but with a stranger's key for `domain`.
    pub fn policy_with_wrong_key(&self, domain: &str) -> String {
        let key: SecretKey =
            fs::read_to_string(self.path(&format!("{domain}.key"))).unwrap().parse().unwrap();
        self.policy.replace(&key.public().to_string(), &SecretKey::generate().public().to_string())
    }

    pub fn serve_command(&self, domain: &str, policy: &str) -> Command {
        fs::write(self.path(&format!("{domain}.yaml")), policy).unwrap();
        let mut command = spry();
        command.current_dir(self.dir.path()).args(["serve", "--domain", domain, "--state", domain]);
        command.args(
            [("policy", "yaml"), ("key", "key"), ("capture", "capture")]
                .map(|(option, ending)| format!("--{option}={domain}.{ending}")),
        );
        command
    }

    pub fn serve(&self, domain: &str) -> Daemon {
        self.start(domain, &mut self.serve_command(domain, &self.policy))
    }

    pub fn start(&self, domain: &str, command: &mut Command) -> Daemon {
        let daemon = self.launch(domain, command.stdin(Stdio::null()));
        eventually("Spry is ready", || daemon.log().contains("ready"));
        daemon
    }

    pub fn launch(&self, name: &str, command: &mut Command) -> Daemon {
        let log = self.path(&format!("{name}.log"));
        let child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        Daemon { child, state: self.path(name), log }
    }

    /// Visits to connect to the server: the handle, its placeholder and the server's end.
    pub fn connect(&self, process: &Process, snapshot: &[u8]) -> (u64, UnixStream, TcpStream) {
        let port = self.server.local_addr().unwrap().port();
        let address =
            [&(libc::AF_INET as u16).to_le_bytes()[..], &port.to_be_bytes(), &[127, 0, 0, 1], &[0; 8]];
        let (address, family, r#type) = (address.concat(), libc::AF_INET, libc::SOCK_STREAM);
        let socket = Socket { family, r#type, address: address.clone(), ..Socket::default() };
        let (handle, placeholder) = process.reserve("customer");
        process.visit(&[call(handle, Op::Socket(socket)), call(handle, Op::Connect(address))], snapshot);
        (handle, placeholder, self.accept())
    }

    fn accept(&self) -> TcpStream {
        let mut client = None;
        eventually("the server is called", || {
            client = self.server.accept().ok();
            client.is_some()
        });
        let (client, _) = client.unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client
    }
}

#[track_caller]
pub fn assert_closes(mut client: TcpStream) {
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

pub struct Daemon {
    child: Child,
    pub state: PathBuf,
    log: PathBuf,
}

impl Daemon {
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn dial(&self) -> Process {
        Process::dial(self.state.join("spry.sock"))
    }

    /// A process that has been welcomed.
    pub fn process(&self) -> Process {
        let process = self.dial();
        assert!(matches!(process.ask(HELLO), Answer::Welcome(welcome) if welcome.domain == "cdn"));
        process
    }

    /// A process with a twin at the customer's.
    pub fn planted(&self) -> Process {
        let process = self.process();
        assert_eq!(process.plant(), DONE);
        process
    }

    /// Each twin is the child of a keeper, which is the root process's, which is the main one's.
    pub fn twins(&self) -> Vec<Pid> {
        children(Pid::from_child(&self.child)).into_iter().flat_map(children).flat_map(children).collect()
    }

    pub fn await_no_twins(&self) {
        let only_the_store = || self.state.join("spry.work").read_dir().unwrap().count() == 1;
        eventually("the twins and their files are gone", || self.twins().is_empty() && only_the_store());
    }

    /// The contents of its files.
    pub fn vault(&self) -> Vec<Vec<u8>> {
        let list = |dir: PathBuf| dir.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        list(self.state.join("spry.vault")).flat_map(list).filter_map(|file| fs::read(file).ok()).collect()
    }

    pub fn memory_holds(&self, text: &[u8]) -> bool {
        let proc = Path::new("/proc").join(self.child.id().to_string());
        let (maps, memory) =
            (fs::read_to_string(proc.join("maps")).unwrap(), File::open(proc.join("mem")).unwrap());
        maps.lines().filter(|line| line.contains(" rw-p ")).any(|line| {
            let mut bounds = line.split(['-', ' ']).map(|number| u64::from_str_radix(number, 16).unwrap());
            let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            memory.read_at(&mut bytes, start).is_ok() && holds(&bytes, text)
        })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("Spry exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("{}:\n{}", self.log.display(), self.log());
        }
    }
}

fn children(parent: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

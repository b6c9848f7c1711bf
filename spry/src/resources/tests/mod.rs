//! A visitor's calls on real files and loopback sockets.

mod files;
mod forwarding;
mod keys;
mod links;
mod streams;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use policy::Policy;
use spry_common::{Current, Who};
use tempfile::TempDir;
use wire::local::call::Op;
use wire::local::{Call, Open, Read, Rename, Reply, Write};
use wire::peer::Ready;

use super::{Handles, Resources};
use crate::root_client::Root;

/// The domain `owner`, with a directory of its own and one process.
struct Site {
    directory: TempDir,
    resources: Resources,
    handles: Arc<Handles>,
    last_handle: u64,
    /// All that has been announced to home.
    news: Arc<Mutex<Vec<Ready>>>,
}

/// An operation, with the handle that it is on if it needs one.
trait Request {
    fn into_call(self) -> Call;
}

impl Request for Op {
    fn into_call(self) -> Call {
        (0, self).into_call()
    }
}

impl Request for (u64, Op) {
    fn into_call(self) -> Call {
        Call { handle: self.0, op: Some(self.1) }
    }
}

impl Site {
    /// Each rule is the inside of a YAML mapping, in which `~` is the directory.
    fn new(rules: &[&str]) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let root = directory.path().canonicalize().unwrap();
        let mut text = "version: 1\nhome: home\ndomains: { home: {}, owner: {} }\nsecrets:\n".to_owned();
        text += "  a: { owner: owner, visits: process }\n  b: { owner: owner, visits: process }\n  theirs: { owner: home }\n";
        text += "  key: { owner: owner, visits: process, release: openssl/sign }\nresources:\n";
        for rule in rules {
            let owner = if rule.contains("owner:") { "" } else { ", owner: owner" };
            text += &format!("  - {{ {}{owner} }}\n", rule.replace('~', root.to_str().unwrap()));
        }
        fs::write(root.join("policy.yaml"), text).unwrap();
        let policy = Policy::load(&root.join("policy.yaml")).unwrap();
        let news = Arc::new(Mutex::new(Vec::new()));
        let home = news.clone();
        Self {
            directory,
            resources: resources(&policy),
            handles: Handles::new(move |ready| home.lock().unwrap().push(ready)).unwrap(),
            last_handle: 0,
            news,
        }
    }

    /// Calls are now those of a process that started here.
    fn become_home(&mut self) {
        let mut policy = self.resources.rules.get().policy.clone();
        policy.home = "owner".into();
        self.resources = resources(&policy);
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().canonicalize().unwrap().join(name)
    }

    fn name(&self, name: &str) -> Vec<u8> {
        self.path(name).into_os_string().into_encoded_bytes()
    }

    /// The path, once its directory exists.
    fn place(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        self.path(name)
    }

    fn put(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.place(name), content).unwrap();
    }

    fn link(&self, name: &str, target: &str) {
        symlink(target, self.place(name)).unwrap();
    }

    async fn call(&mut self, request: impl Request) -> Reply {
        self.resources.call(&self.handles, &Who::default(), request.into_call()).await
    }

    fn reserve(&mut self) -> u64 {
        self.last_handle += 1;
        self.handles.expect(self.last_handle);
        self.last_handle
    }

    async fn open(&mut self, name: &str, flags: i32) -> Reply {
        let handle = self.reserve();
        self.call((handle, Op::Open(Open { path: self.name(name), flags, mode: 0o6700 }))).await
    }

    async fn contents(&mut self, name: &str) -> Reply {
        let handle = ok(self.open(name, libc::O_RDONLY).await);
        self.call(read(handle, 1 << 16)).await
    }

    async fn rename(&mut self, from: &str, to: &str) -> Reply {
        self.call(Op::Rename(Rename { from: self.name(from), to: self.name(to), no_replace: false })).await
    }
}

fn resources(policy: &Policy) -> Resources {
    let root = Root::within(Current::new(policy, "owner"), None).unwrap();
    let rules = Arc::new(Current::new(policy, "owner"));
    let controls =
        crate::controls::Controls::new(rules.clone(), "/dev/null".into(), channel::SecretKey::generate());
    Resources::new(rules, Arc::new(controls), root.calls(None).unwrap())
}

fn read(handle: u64, length: u64) -> (u64, Op) {
    (handle, Op::Read(Read { length, ..Read::default() }))
}

fn write(handle: u64, data: &str, secrets: &[&str]) -> (u64, Op) {
    let secrets = secrets.iter().map(|&secret| secret.into()).collect();
    (handle, Op::Write(Write { data: data.into(), secrets, ..Write::default() }))
}

#[track_caller]
fn ok(reply: Reply) -> u64 {
    reply.result.try_into().unwrap_or_else(|_| panic!("{reply:?}"))
}

#[track_caller]
fn fails(reply: Reply, errno: i32) {
    assert_eq!(reply, Reply { result: (-errno).into(), ..Reply::default() });
}

#[track_caller]
fn refused(reply: Reply, words: &str) {
    assert!(reply.refusal.contains(words), "{reply:?}");
    fails(Reply { refusal: String::new(), ..reply }, libc::EACCES);
}

/// Checks the data, and that all of it has exactly these labels.
#[track_caller]
fn holds(reply: Reply, data: &str, secrets: &[&str]) {
    assert_eq!((reply.result, &*reply.data), (data.len() as i64, data.as_bytes()));
    let runs: Vec<_> =
        reply.labelled.iter().map(|run| (run.start, run.length, run.secrets.join(" "))).collect();
    let whole = (!secrets.is_empty()).then(|| (0, data.len() as u64, secrets.join(" ")));
    assert_eq!(runs, Vec::from_iter(whole));
}

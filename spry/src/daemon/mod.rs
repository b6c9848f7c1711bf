//! Starting and stopping: `spry serve` and `spry trial`.

pub mod admin;
mod agreement;
mod links;
mod privilege;
mod reload;
mod role;

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use channel::SecretKey;
use policy::Policy;
use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use spry_common::{Account, Current, Origin, Rules};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};

use self::reload::{Lacks, Reloader};
use self::role::Role;
use crate::connection::Connection;
use crate::domain::Domain;
use crate::identity::{check_key, own_entry, own_key, own_name};
use crate::inode_list;
use crate::owner::{Trace, enforce_revocations};
use crate::peers::Capture;
use crate::root_client::Root;
use crate::state::{self, State};
use crate::tasks::accepted;

/// How long a dump or a restore that is under way may hold up the exit.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Serve {
    #[command(flatten)]
    origin: Origin,
    /// Which of the policy's domains this is [default: the one that has this key]
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Where to keep the socket, spry.sock, and working files [default: /run/spry, or ~/.local/state/spry]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Whom to run as, if started by root [default: spry, or else uid 65521]
    #[arg(long, value_name = "USER")]
    user: Option<String>,
    /// Append every message from a peer to this file, decrypted
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
    /// Append what visiting processes do here to this file, for `spin view`
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Serve Prometheus metrics at this address and port, to anyone who can connect there
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    /// The least that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    pub log: tracing::Level,
}

#[derive(clap::Args)]
pub struct Trial {
    /// The policy
    #[arg(long, value_name = "FILE")]
    policy: PathBuf,
    /// Append every message that home gets from a peer to this file, decrypted
    #[arg(long, value_name = "FILE")]
    capture: Option<PathBuf>,
}

pub fn serve(options: Serve) -> Result<()> {
    let policy = Policy::load(&options.origin.policy)?;
    policy.require_keys()?;
    let name = options.domain.clone().map_or_else(|| own_name(&options.origin, &policy), Ok)?;
    let is_traceable = options.trace.is_none() || name != policy.home;
    ensure!(is_traceable, "{name} is home, which has no visitors to trace; use `spin --trace`");
    own_entry(&options.origin, &policy, &name)?;
    let account = Account::for_main_process(options.user.as_deref())?;
    prepare_process()?;
    let rules = Rules::new(policy.clone(), &name);
    // The main process keeps none of its user's other groups.
    let main = account.clone().map(|account| Account { groups: Vec::new(), ..account });
    let need = main.map(|user| user.act(|| privilege::do_without_root(&options.origin, &rules))).transpose();
    let reason =
        need.context("cannot change user; give root CAP_SETUID and CAP_SETGID")?.and_then(Result::err);
    let fork =
        |reason| anyhow::Ok((Root::fork(Current::new(&policy, &name), options.origin.clone())?, reason));
    let forked = reason.map(fork).transpose()?;
    let result = serve_as(account, &options, &name, &policy, forked.as_ref());
    forked.inspect(|(root, _)| root.end());
    result
}

/// The main process. It opens its own files, and then gives up its privilege.
/// `forked` is the root process, if there is one, with the reason for it.
fn serve_as(
    user: Option<Account>,
    options: &Serve,
    name: &str,
    policy: &Policy,
    forked: Option<&(Root, anyhow::Error)>,
) -> Result<()> {
    let key = own_key(&options.origin)?;
    check_key(&options.origin, policy, name, &key)?;
    let state = State::claim(&options.state.clone().unwrap_or_else(state::default_dir), user.as_ref())?;
    let is_in_memory = options.state.is_none() && state::default_is_in_memory();
    let needs_disk = is_in_memory && inode_list::is_needed(&Rules::new(policy.clone(), name).on_host);
    let lasting = needs_disk.then(|| inode_list::claim_lasting(user.as_ref())).transpose()?;
    let capture = open_log(options.capture.as_deref())?.map(Capture);
    let trace = open_log(options.trace.as_deref())?.map(Trace);
    let metrics = options.metrics.map(listen_for_metrics).transpose()?;
    let (starter, has_given_up_root) = (geteuid().as_raw(), user.is_some() && forked.is_none());
    user.as_ref().map(Account::assume).transpose()?;
    lasting.as_ref().map(|lasting| inode_list::carry_over(&state, lasting)).transpose()?;
    let within = || Root::within(Current::new(policy, name), Some(options.origin.clone()));
    let mut root = forked.map_or_else(within, |(root, _)| Ok(root.clone()))?;
    root.user = starter;
    run(async {
        let (stop, hangups) = (stop_signal()?, signal(SignalKind::hangup())?);
        let list_dir = lasting.as_ref().unwrap_or(&state).dir();
        let domain = Domain::new(policy, name, key, root.clone(), &state.dir(), Some(&list_dir), capture)?;
        let role = Role::new(domain.clone(), trace)?;
        tokio::spawn(enforce_revocations(domain.clone()));

        let published = || std::fs::read(state.path(wire::VIEW_NAME)).ok();
        let old_view = published();
        let lacks = Lacks { root: has_given_up_root, disk: is_in_memory && !needs_disk };
        let reloader = Reloader::start(role.clone(), options.origin.clone(), lacks)?;
        // As after a reload, no running process may still go by the old policy once Spry is ready.
        if old_view.is_some_and(|old| Some(old) != published()) {
            tokio::time::sleep(2 * wire::VIEW_LAG).await;
        }
        domain.resources.root.remember();
        let listener = state.listen(state::SOCKET)?;
        tokio::spawn(admin::serve(state.listen(state::CONTROL)?, reloader.clone()));
        if let Some(listener) = metrics {
            tokio::spawn(admin::metrics::serve(listener.try_into()?, reloader.clone()));
        }
        tokio::spawn(reloader.clone().prune_hourly());
        tokio::spawn(reloader.reload_on_hangup(hangups));
        forked.inspect(|(_, reason)| tracing::info!("keeping a root process, since {reason}"));
        tracing::info!("ready: serving {name} at {}", state.path(state::SOCKET).display());
        sd_notify::notify(false, &[sd_notify::NotifyState::Ready]).context("cannot tell systemd")?;
        tokio::spawn(accept(listener, role));
        // Checking now spares the first visit the wait, and tells the operator before any process.
        if policy.needs_criu(name) {
            let check = root.clone().check_criu();
            tokio::spawn(async {
                check.await.map_err(|error| tracing::error!("no process can move: {error:#}"))
            });
        }
        tokio::select! {
            biased;
            () = stop => {
                domain.resources.root.remember();
                Ok(())
            }
            error = root.lost() => Err(error),
        }
    })
}

pub fn trial(options: Trial) -> Result<()> {
    // The terminal's signals are for the program. This fails only in a process that leads its own group.
    let _ = rustix::process::setsid();
    prepare_process()?;
    let mut policy = Policy::load(&options.policy)?;
    let mut keys = BTreeMap::new();
    for (name, domain) in &mut policy.domains {
        domain.hosts.truncate(1);
        domain.replicas = 1;
        domain.hosts[0].key = Some(keys.entry(name.clone()).or_insert_with(SecretKey::generate).public().0);
    }
    let work =
        (tempfile::Builder::new().prefix("spry-").permissions(Permissions::from_mode(0o700)).tempdir())
            .context("cannot make a state directory; check TMPDIR")?;
    let capture = open_log(options.capture.as_deref())?.map(Capture);
    run(async {
        let stop = stop_signal()?;
        let first = Connection::new(io::stdin().as_fd().try_clone_to_owned()?)
            .context("standard input is not a process's connection; use `spin --policy`")?;
        let mut start = |name: &str, number: usize, capture| {
            let key = keys.remove(name).expect("each domain starts once");
            let root = Root::within(Current::new(&policy, name), None)?;
            let dir = work.path().join(number.to_string());
            Role::new(Domain::new(&policy, name, key, root, &dir, None, capture)?, None)
        };
        let role = start(&policy.home, 0, capture)?;
        let home = role.home().expect("it has the name of home");
        for (name, number) in home.domain.peers().keys().zip(1..) {
            links::pair(&role, &start(name, number, None)?)?;
        }
        release_stdio()?;
        home.start(first);
        tokio::select! {
            () = stop => {}
            () = home.living.closed() => {}
        }
        Ok(())
    })
}

/// Opens a trace or a capture, which may hold secrets.
fn open_log(path: Option<&Path>) -> Result<Option<File>> {
    let open = |path| File::options().append(true).create(true).mode(0o600).open(path);
    path.map(|path| open(path).with_context(|| format!("cannot open {}", path.display()))).transpose()
}

fn listen_for_metrics(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).and_then(|it| it.set_nonblocking(true).map(|()| it));
    listener.with_context(|| format!("cannot listen at {address}; give --metrics a free address"))
}

fn prepare_process() -> io::Result<()> {
    // Each process costs several descriptors, and the usual soft limit is 1,024.
    let limit = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit })?;
    // SAFETY: this installs no handler. If the signal were ignored, CRIU's exit status would be lost.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    Ok(())
}

/// Runs `main`, and then drops every other task, which kills the twins and removes their files.
fn run(main: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(main);
    runtime.shutdown_timeout(SHUTDOWN_GRACE);
    result
}

fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Lets go of the streams shared with the program, whose readers would otherwise wait for Spry too.
fn release_stdio() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

async fn accept(listener: UnixListener, role: Role) {
    loop {
        tokio::spawn(role.clone().greet(accepted(|| Connection::accept(&listener)).await));
    }
}

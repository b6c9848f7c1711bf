//! Spry, the daemon that serves one domain. This crate is its main process, and `spry-root` its root process.
//!
//! The main process has no privilege. It runs on one thread, as one task a process and one a link, so a move
//! crosses no thread. CRIU, hashing and waiting for a flush go to the blocking pool. Open disk files are read
//! and written in place. Each row uses only those beneath it:
//!
//! 1. `commands`, and `daemon`: start-up, reloading, making links, and the admin socket.
//! 2. The two roles: `home` serves the processes that started here, and `owner` those that come from home.
//! 3. `domain`: the state that both roles have.
//! 4. `resources` (calls on files and sockets), `controls` (limits and the audit log), `peers` (hosts and links),
//!    and the clients of the two other processes, `executor_client` and `root_client`.
//! 5. The other modules, which are small, and `spry-common`.

mod commands;
mod connection;
mod controls;
mod daemon;
mod domain;
mod earlier_values;
mod edges;
mod executor_client;
mod home;
mod identity;
mod inode_list;
mod logging;
mod owner;
mod peers;
mod resources;
mod root_client;
mod state;
mod tasks;
mod untrusted;
mod users;

use std::alloc::System;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use channel::SecretKey;
use clap::{CommandFactory, Parser};
use rustix::fs::{FileType, Mode};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use zeroizing_alloc::ZeroAlloc;

use self::commands::{attest, digest, doctor, pairing, sign};
use self::daemon::admin::Target;
use self::identity::read_key;

/// Snapshots and the contents of secret files pass through buffers that libraries make and free.
/// Wiping every freed block covers them all.
#[global_allocator]
static ALLOCATOR: ZeroAlloc<System> = ZeroAlloc(System);

/// Serves one domain for programs that run under spin.
#[derive(Parser)]
#[command(name = "spry", version)]
enum Command {
    /// Make this host's key and a first policy, and print the line that peers pair with
    Init(pairing::Init),
    /// Add a peer to the policy from its line, after showing what that grants
    Pair(pairing::Pair),
    /// Replace this host's key, and print the line that peers pair with again
    Rekey(spry_common::Origin),
    /// Print a new private key
    Keygen,
    /// Print the public key of the private key on standard input
    Pubkey,
    /// Print the digests of a program, its libraries and spin, for a secret's `code`
    Digest(digest::Digest),
    /// Make standard input into a signed update for a guarded file
    Sign(sign::Sign),
    /// Print a signed statement of a file's hash and rule
    Attest(attest::Attest),
    /// Check the statement on standard input
    Verify(attest::Verify),
    /// Serve one domain of a policy
    Serve(daemon::Serve),
    /// List or verify the audit log
    Audit(commands::audit::Listing),
    /// Show a running Spry's peers, processes, twins and moves
    Status {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Have a running Spry read its policy and key again, as SIGHUP does, and wait for the outcome
    Reload(Target),
    /// Print the JSON Schema of a policy
    Schema {
        /// Of a file that a policy includes
        #[arg(long)]
        included: bool,
    },
    /// Check this host, for `spin doctor`
    #[command(hide = true)]
    Doctor(doctor::Doctor),
    /// Serve every domain of a policy to the process on standard input, for `spin --policy`
    #[command(hide = true)]
    Trial(daemon::Trial),
    /// Check the images on standard input, for the root process
    #[command(hide = true)]
    CheckImages { user: Option<String> },
    /// Search an archive for secrets, for the Spry on standard input
    #[command(hide = true)]
    SearchArchive { name: String },
    /// Hold keys and sign with them, for the Spry on standard input
    #[command(hide = true)]
    Executor { duty: String },
}

fn main() -> ExitCode {
    manual::offer(Command::command);
    let command = Command::parse();
    logging::start(if let Command::Serve(options) = &command { options.log } else { tracing::Level::INFO });
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Left alone, each thread of the blocking pool would keep a heap as large as the largest checkpoint.
fn keep_heap_small() {
    let settings =
        [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 4 << 20)];
    // SAFETY: there is no other thread yet.
    settings.into_iter().for_each(|(setting, value)| _ = unsafe { libc::mallopt(setting, value) });
}

fn run(command: Command) -> Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot turn off core dumps")?;
    keep_heap_small();
    match command {
        Command::Init(options) => options.run(),
        Command::Pair(options) => options.run(),
        Command::Rekey(origin) => pairing::rekey(&origin),
        Command::Keygen => keygen(),
        Command::Pubkey => {
            let key = read_key(io::stdin()).context("standard input")?;
            Ok(writeln!(io::stdout(), "{}", key.public())?)
        }
        Command::Digest(files) => files.run(),
        Command::Sign(update) => update.run(),
        Command::Attest(request) => request.run(),
        Command::Verify(expected) => expected.run(),
        Command::Serve(options) => daemon::serve(options),
        Command::Audit(listing) => listing.run(),
        Command::Status { target, json } => target.show_status(json),
        Command::Reload(target) => target.reload(),
        Command::Schema { included } => Ok(io::stdout().write_all(policy::json_schema(included).as_bytes())?),
        Command::Doctor(options) => doctor::examine(options),
        Command::Trial(options) => daemon::trial(options),
        Command::CheckImages { user } => spry_root::check_images(user.as_deref()),
        Command::SearchArchive { name } => resources::run_search(&name),
        Command::Executor { duty } => executor_client::run_executor(&duty),
    }
}

fn keygen() -> Result<()> {
    // A shell makes the file of `spry keygen > FILE` readable by all.
    if FileType::from_raw_mode(rustix::fs::fstat(io::stdout())?.st_mode).is_file() {
        rustix::fs::fchmod(io::stdout(), Mode::RUSR | Mode::WUSR)
            .context("cannot make the key's file private")?;
    }
    Ok(writeln!(io::stdout(), "{}", *SecretKey::generate().reveal())?)
}

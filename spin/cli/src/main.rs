//! The `spin` command.

// Rust's own start-up would ignore SIGPIPE and reopen closed standard descriptors, and the program
// must inherit both as they were.
#![cfg_attr(not(test), no_main)]

mod connect;
mod doctor;
mod search;

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use explain::Trace;
use policy::Policy;
use runtime::{Detail, Settings, Trick};
use rustix::fs::{Mode, OFlags};

/// Runs a program across machines whose owners do not share their secrets.
#[derive(Parser)]
#[command(version, args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// This machine's Spry
    #[arg(long, value_name = "SOCKET", default_value_os_t = wire::places::Places::in_use().socket())]
    spry: PathBuf,
    /// Try a policy, with all its domains on this machine
    #[arg(long, value_name = "FILE", conflicts_with = "spry")]
    policy: Option<PathBuf>,
    /// Write each move, release and refusal to FILE, as JSON Lines
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Also trace where secrets are read and which functions handle them, for `spin explain` (slow)
    #[arg(long, requires_all = ["policy", "trace"], conflicts_with = "spry")]
    study: bool,
    /// When to track labels
    #[arg(long, value_name = "WHEN", default_value = "demand")]
    track: Track,
    /// Turn off a speed trick, to measure it or to rule it out
    #[arg(long, value_name = "TRICK", hide = true)]
    without: Vec<Trick>,
    /// Print the translations of the blocks whose function or file has TEXT in its name
    #[arg(long, value_name = "TEXT", hide = true)]
    list_translations: Option<String>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    program: Vec<OsString>,
}

#[derive(Subcommand)]
enum Command {
    /// Check a policy, and say who can see what
    Check { policy: PathBuf },
    /// Check what the policy needs of this host, Spry and its peers, and say how to mend what fails
    Doctor {
        /// Say instead which cryptographic libraries this program has, and what calls can serve in each
        #[arg(conflicts_with_all = ["state", "policy"])]
        program: Option<PathBuf>,
        /// Spry's state directory [default: /run/spry]
        #[arg(long, value_name = "DIR")]
        state: Option<PathBuf>,
        /// The policy to check for, if no Spry is running [default: /etc/spry/policy.yaml]
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
    },
    /// Say why a program moved or was refused, and which function to consider releasing
    Explain {
        trace: PathBuf,
        /// Print only the suggested summary
        #[arg(long)]
        yaml: bool,
        /// Print only a draft of `default: deny` and its `allow` list
        #[arg(long, conflicts_with = "yaml")]
        allow: bool,
    },
    /// Show traces on one timeline, in a browser
    #[command(disable_help_flag = true)]
    View {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<OsString>,
    },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Track {
    /// Run natively until a page that holds a secret is touched
    Demand,
    /// Never run natively
    Always,
}

#[cfg_attr(not(test), unsafe(no_mangle))]
extern "C" fn main() -> i32 {
    let words: Vec<OsString> = std::env::args_os().collect();
    let outcome = match &words[..] {
        [_, option, handover] if option == runtime::RESUME => resume(handover),
        _ => {
            manual::offer(Arguments::command);
            Arguments::try_parse_from(words).map_or_else(usage, execute)
        }
    };
    let status = outcome.unwrap_or_else(|error| {
        eprintln!("spin: {error:#}");
        error.downcast_ref::<search::NotRunnable>().map_or(runtime::FAILURE, search::NotRunnable::status)
    });
    std::io::stdout().flush().map_or(runtime::FAILURE, |()| status)
}

fn usage(error: clap::Error) -> Result<i32> {
    error.print()?;
    Ok(if error.use_stderr() { runtime::FAILURE } else { 0 })
}

fn resume(handover: &OsString) -> Result<i32> {
    let handover = handover.to_str().and_then(|number| number.parse().ok()).context("not a descriptor")?;
    match runtime::resume(handover)? {}
}

fn read_trace(path: &Path) -> Result<Trace> {
    let file = File::open(path).with_context(|| format!("cannot read the trace {}", path.display()))?;
    Trace::read(&path.to_string_lossy(), BufReader::new(file))
}

/// Becomes one of the programs beside this one, and returns only to say why it cannot.
fn hand_over(name: &str, arguments: impl IntoIterator<Item = OsString>) -> Result<String> {
    let program = std::env::current_exe()?.with_file_name(name);
    Err(std::process::Command::new(&program).args(arguments).exec())
        .with_context(|| format!("cannot run {}; install {name} beside spin", program.display()))
}

fn execute(arguments: Arguments) -> Result<i32> {
    if let Some(command) = arguments.command {
        let text = match command {
            Command::Check { policy } => Policy::load(&policy)?.describe(),
            Command::Explain { trace, yaml: true, .. } => read_trace(&trace)?.suggestion()?,
            Command::Explain { trace, allow: true, .. } => read_trace(&trace)?.allowances()?,
            Command::Explain { trace, .. } => read_trace(&trace)?.to_string(),
            Command::View { arguments } => hand_over("spin-view", arguments)?,
            Command::Doctor { program: Some(program), .. } => {
                let (report, is_served) = doctor::examine(&program)?;
                std::io::stdout().write_all(report.as_bytes())?;
                return Ok((!is_served).into());
            }
            Command::Doctor { state, policy, .. } => {
                let given = [("--state", state), ("--policy", policy)].into_iter();
                let options = given.filter_map(|(name, path)| Some([name.into(), path?.into()])).flatten();
                hand_over("spry", ["doctor".into()].into_iter().chain(options))?
            }
        };
        std::io::stdout().write_all(text.as_bytes())?;
        return Ok(0);
    }
    let spry = match &arguments.policy {
        Some(policy) => connect::trial(policy)?,
        None => connect::local(&arguments.spry)?,
    };
    let trace = arguments.trace.map(|path| {
        // Every process of the program appends to the one file.
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::APPEND | OFlags::CLOEXEC;
        let file = rustix::fs::open(&path, flags, Mode::from_raw_mode(0o666)).map(File::from);
        file.with_context(|| format!("cannot write the trace {}", path.display()))
    });
    let detail = match (&arguments.policy, arguments.study) {
        (None, _) => Detail::Off,
        (Some(_), false) => Detail::Offered,
        (Some(_), true) => Detail::Studied,
    };
    let options = runtime::Options {
        spry,
        state: connect::state(&arguments.spry).filter(|_| arguments.policy.is_none()),
        trace: trace.transpose()?,
        settings: Settings {
            always_track: arguments.track == Track::Always,
            detail,
            without: arguments.without,
            listed: arguments.list_translations,
        },
    };
    match runtime::run(search::find(arguments.program)?, options)? {}
}

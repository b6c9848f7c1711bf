//! Serving the page on loopback, and the batches with which it follows the traces.
//!
//! Any local user can connect, and any web page can make a browser try. So every path starts with a token
//! that only our standard output is told, and a request for any host but this one is refused.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::page;
use crate::source::Traces;

/// Browsers open connections that they never use, and each holds a thread until it times out.
const THREADS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_REQUEST: usize = 32 << 10;

const HEADERS: &str = "Connection: close\r\nCache-Control: no-store\r\nReferrer-Policy: no-referrer\r\n\
    X-Content-Type-Options: nosniff\r\nX-Frame-Options: DENY\r\nCross-Origin-Resource-Policy: same-origin\r\n";

struct Server {
    token: String,
    log: Mutex<Log>,
}

/// Every batch since the traces were last replaced.
struct Log {
    traces: Traces,
    /// How many batches there were before that.
    forgotten: usize,
    batches: Vec<String>,
}

struct Response {
    status: &'static str,
    kind: &'static str,
    body: String,
}

pub fn serve(paths: Vec<PathBuf>, port: u16) -> Result<()> {
    for path in paths.iter().filter(|path| path.exists()) {
        ensure!(
            path.is_file(),
            "cannot follow {}, which is not a file; write a page with -o",
            path.display()
        );
    }
    let mut log = Log { traces: Traces::open(&paths)?, forgotten: 0, batches: Vec::new() };
    log.update()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
    let server = Server { token: page::unguessable()?, log: Mutex::new(log) };
    writeln!(std::io::stdout(), "http://{}/{}/", listener.local_addr()?, server.token)?;
    eprintln!("spin: open that address in a browser, and keep it to yourself; Ctrl-C ends this");
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(|| listener.incoming().flatten().for_each(|stream| _ = server.converse(stream)));
        }
    });
    Ok(())
}

impl Log {
    fn update(&mut self) -> Result<()> {
        if self.traces.reopen()? {
            self.forgotten += std::mem::take(&mut self.batches).len();
        }
        self.batches.extend(self.traces.read()?);
        Ok(())
    }

    /// For a page that has had `seen` batches. If `first` is news to it, it starts again.
    fn since(&mut self, seen: usize) -> Result<String> {
        self.update()?;
        let (first, next) = (self.forgotten, self.forgotten + self.batches.len());
        let batches = self.batches.get(seen.saturating_sub(first)..).unwrap_or_default().join(",");
        Ok(format!(r#"{{"first":{first},"next":{next},"batches":[{batches}]}}"#))
    }
}

impl Server {
    fn converse(&self, mut stream: TcpStream) -> Result<()> {
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let (mut buffer, mut length) = (vec![0; LONGEST_REQUEST], 0);
        let Response { status, kind, body } = loop {
            let more = stream.read(&mut buffer[length..])?;
            ensure!(more > 0, "the request is unfinished or too long");
            length += more;
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut request = httparse::Request::new(&mut headers);
            if request.parse(&buffer[..length])?.is_complete() {
                break self.answer(&request);
            }
        };
        let length = body.len();
        let head = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}; charset=utf-8\r\nContent-Length: {length}\r\n{HEADERS}\r\n"
        );
        stream.write_all(head.as_bytes())?;
        Ok(stream.write_all(body.as_bytes())?)
    }

    fn answer(&self, request: &httparse::Request) -> Response {
        let plain = |status, body: &str| Response { status, kind: "text/plain", body: body.to_owned() };
        let Some(rest) = self.authorise(request) else {
            return plain("403 Forbidden", "Open the whole address that `spin view` printed.\n");
        };
        let (kind, body) = match rest.parse() {
            _ if rest.is_empty() => ("text/html", page::render(None)),
            Ok(seen) => ("application/json", self.log.lock().expect("no thread has panicked").since(seen)),
            Err(_) => return plain("404 Not Found", ""),
        };
        match body {
            Ok(body) => Response { status: "200 OK", kind, body },
            Err(error) => plain("500 Internal Server Error", &format!("{error:#}")),
        }
    }

    /// The path after the token, if the request may be answered.
    fn authorise<'a>(&self, request: &httparse::Request<'_, 'a>) -> Option<&'a str> {
        let host = request.headers.iter().find(|header| header.name.eq_ignore_ascii_case("host"))?;
        // Any port will do, as a tunnel may have another.
        let is_local =
            matches!(str::from_utf8(host.value).ok()?.split(':').next()?, "127.0.0.1" | "localhost");
        let (token, rest) = request.path?.strip_prefix('/')?.split_once('/')?;
        // The time that this takes does not show how much of a guess was right.
        let difference =
            token.bytes().zip(self.token.bytes()).fold(0, |sum, (a, b)| std::hint::black_box(sum | a ^ b));
        (is_local && request.method == Some("GET") && token.len() == self.token.len() && difference == 0)
            .then_some(rest)
    }
}

//! `keyweir explain`: the request path's own verdict, with no network.

mod login;

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    net::IpAddr,
    path::PathBuf,
};

use anyhow::{Context as _, anyhow};
use bytes::Bytes;
use clap::Args;
use http::{HeaderName, Request, request::Parts};
use keyweir_config::{
    Config,
    address::may_dial,
    host::Host,
    localhost,
    policy::{Permit, Provider, Target},
    refusal::{Reason, Refusal},
    schema::Mode,
    values::Url,
};

use self::login::Server;
use super::{
    Rules,
    output::{plain, print},
};
use crate::{
    inspect::{
        advice::{self, Hints, Situation},
        decode,
        leaks::Search,
    },
    relay::{
        http::{ClientConnection, HttpCall, RequestBody, head},
        path::{self, Call, Context, Report},
    },
};

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    rules: Rules,
    /// As in POST; or SQL, or SSH
    method: String,
    /// As in https://HOST/PATH, postgres://HOST/DATABASE or ssh://HOST
    url: String,
    /// The statement or the command; short for a body
    #[arg(conflicts_with = "body")]
    text: Option<String>,
    /// The request's body; `-` is standard input
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    /// A header, as in 'content-encoding: gzip'
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE")]
    headers: Vec<String>,
}

/// A request that may go.
struct Allowed {
    /// What to print after the verdict: a label and a text for each line.
    lines: Vec<(&'static str, String)>,
    /// The body as it would leave.
    body: Bytes,
}

pub async fn explain(options: &Options, state: Option<&std::path::Path>) -> anyhow::Result<u8> {
    let config = options.rules.load(state)?;
    let profile = config.profile(options.rules.profile.as_ref()).map_err(anyhow::Error::msg)?;
    let head = options.head()?;
    let (body, rest_of_body) = options.read_body(config.limits.body.0)?;
    anyhow::ensure!(options.url.contains("://"), "write the URL with its scheme, as in https://{}", options.url);
    let watchlist = super::leaks::open_watchlist(&config)?;
    if let Some(watchlist) = &watchlist {
        watchlist.refresh(None).await.into_iter().try_for_each(Err)?;
    }
    let mut report = Report::default();
    let context = Context::without_session(&config, profile).with_leaks(watchlist.as_deref());
    let verdict = match (Server::parse(&options.method, &options.url)?, options.url.parse::<Url>()) {
        (Some(server), _) => {
            anyhow::ensure!(options.headers.is_empty(), "only HTTP has headers");
            let judged = server.judge(context, body, &mut report).await;
            judged.map(|permit| Allowed { lines: describe(&permit, &report), body: Bytes::new() })
        }
        (None, Ok(url)) => judge(context, &url, head, body, &mut report).await,
        (None, Err(why)) => Err(Reason::BadHost.refuse(why)),
    };
    print(if verdict.is_ok() { "allow" } else { "deny" })?;
    if let Some(provider) = &report.provider {
        print_line("provider", provider.name.as_str())?;
    }
    let masking = watchlist.map(|watchlist| Search::without_session(&watchlist, None));
    match verdict {
        Ok(mut allowed) => {
            if let Some(masked) = masking.and_then(|search| search.mask_body(&allowed.body, "", false)) {
                allowed.body = masked.into();
            }
            print_allowed(&allowed, rest_of_body)?;
        }
        Err(mut refusal) => {
            if let Some(search) = &masking {
                // A remedy would list the command.
                report.notes.subject.command.take_if(|command| search.find(command.as_bytes()).is_some());
                refusal.message = search.mask_text(&refusal.message).into();
                // A remedy would name the host.
                report.target.take_if(|target| search.find(target.host.bare().as_bytes()).is_some());
                report.path = search.mask_text(&report.path).into();
            }
            print_refusal(Situation { config: &config, profile }, &report, &refusal)?;
            return Ok(1);
        }
    }
    Ok(0)
}

impl Options {
    fn head(&self) -> anyhow::Result<Parts> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.method =
            self.method.to_ascii_uppercase().parse().map_err(|_| anyhow!("`{}` is not a method", self.method))?;
        for header in &self.headers {
            let (name, value) = header.split_once(':').context("a header is written 'NAME: VALUE'")?;
            head.headers.append(name.trim().parse::<HeaderName>()?, value.trim().parse()?);
        }
        Ok(head)
    }

    /// Reads the body up to one byte past `limit`, and returns the file with the rest of it too.
    fn read_body(&self, limit: usize) -> anyhow::Result<(Bytes, Option<File>)> {
        let Some(path) = &self.body else { return Ok((self.text.clone().unwrap_or_default().into(), None)) };
        let read = || -> io::Result<_> {
            let file = File::open(if path.as_os_str() == "-" { "/dev/stdin".as_ref() } else { path.as_path() })?;
            let mut body = Vec::new();
            (&file).take(limit as u64 + 1).read_to_end(&mut body)?;
            Ok((body.into(), Some(file)))
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

async fn judge(
    context: Context<'_>,
    url: &Url,
    mut head: Parts,
    body: Bytes,
    report: &mut Report,
) -> Result<Allowed, Refusal> {
    let (config, profile) = (context.config, context.profile()?);
    let mut target = Target::from(url);
    let patterns = profile.providers.iter().flat_map(|provider| &provider.rules.hosts);
    let local_hosts = localhost::named_ports(patterns).remove(&target.port).unwrap_or_default();
    head.uri = url.uri.clone();
    let hints = Hints::of(&head);
    let connection = ClientConnection { local_hosts, ..ClientConnection::to(&target) };
    target = head::target(&connection, &head).unwrap_or(target);
    let mut call = HttpCall::new(&connection, head, RequestBody::whole(body), None);
    let line = call.line();
    *report = Report::unrecorded(&line);
    report.hints = hints;
    report.provider = profile.provider(&target.host, target.port).cloned();
    report.target = Some(target);

    if let Some(provider) = &report.provider {
        check_address(config, provider, &url.host)?;
        let relayed = match provider.rules.mode {
            Mode::Tcp => Some("mode = \"tcp\": relayed unread"),
            Mode::Passthrough if url.tls => Some("mode = \"passthrough\": relayed unopened"),
            _ => None,
        };
        if let Some(rule) = relayed {
            return Ok(Allowed { lines: vec![("rule", rule.into())], body: call.body.read });
        }
    }
    let permit = path::judge(context, &line, &mut call, report).await?.request.permit;
    if permit.is_answered_locally() {
        let rule = "a login's refresh: the gateway answers it, and sends nothing";
        return Ok(Allowed { lines: vec![("rule", rule.into())], body: Bytes::new() });
    }
    if permit.rule().is_none() && permit.approval_scope().is_none() {
        check_address(config, permit.provider(), &url.host)?;
        return Ok(Allowed { lines: vec![("rule", "`[run] allow`, with no credential".into())], body: call.body.read });
    }
    if permit.rule().is_none() {
        // Only a person can let an unknown host through, so the rules' own verdict is a refusal.
        let message = format!("no rule allows the host {}", permit.target().authority());
        return Err(Reason::HostNotAllowed.refuse(message));
    }
    let mut body = call.body.read;
    if permit.dialect().is_some() {
        body =
            decode::whole(&call.head.headers, &body, context.body_memory(), context.buffer_memory())?.unwrap_or(body);
    }
    Ok(Allowed { lines: describe(&permit, report), body })
}

/// Checks an address that is known without a lookup, which `explain` never makes.
fn check_address(config: &Config, provider: &Provider, host: &Host) -> Result<(), Refusal> {
    if localhost::is_localhost(host) {
        return Ok(());
    }
    if host.is_loopback() && !config.is_written(&["providers", provider.name.as_str()]) {
        let message = format!("in a sandbox, {host} is the sandbox's own, and no flag changes that");
        return Err(Reason::AddressNotAllowed.refuse(message));
    }
    let address: IpAddr = match host {
        Host::Address(address) => *address,
        Host::Name(_) => return Ok(()),
    };
    let listed = config.upstream.allow_networks.iter().chain(&provider.rules.allow_networks);
    let listed: Vec<_> = listed.map(|network| network.0).collect();
    if may_dial(address, &listed) || provider.rules.base_url.is_some() {
        return Ok(());
    }
    let message = "the address is not public, and `allow_networks` does not list it";
    Err(Refusal { address: Some(address), ..Reason::AddressNotAllowed.refuse(message) })
}

fn describe(permit: &Permit, report: &Report) -> Vec<(&'static str, String)> {
    let rules = &permit.provider().rules;
    let age = "the version is younger than `min_age`, which only the registry knows";
    let list = |names: &[String]| (!names.is_empty()).then(|| names.join(", "));
    let lines = [
        ("rule", permit.rule().map(Into::into)),
        ("user", rules.user.clone()),
        ("kinds", list(&report.notes.subject.statements)),
        ("tables", list(&report.notes.subject.tables)),
        ("sent to", rules.base_url.as_ref().map(ToString::to_string)),
        ("secret", rules.secret.as_ref().map(ToString::to_string)),
        ("approval", permit.approval_scope().map(|scope| format!("it waits for a person, by the `ask` rule {scope}"))),
        ("unless", report.notes.depends_on_age.then(|| age.into())),
        ("warning", report.leak.as_ref().map(|leak| leak.message.clone())),
        ("stripped", list(&report.stripped)),
    ];
    lines.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

/// `rest_of_body` holds more only for a body that passes unread, which may be longer than the limit.
fn print_allowed(Allowed { lines, body }: &Allowed, rest_of_body: Option<File>) -> io::Result<()> {
    for (label, text) in lines {
        print_line(label, text)?;
    }
    if body.is_empty() {
        return Ok(());
    }
    let mut out = io::stdout().lock();
    out.write_all(b"\n")?;
    out.write_all(body)?;
    if let Some(mut rest) = rest_of_body {
        io::copy(&mut rest, &mut out)?;
    }
    if out.is_terminal() && !body.ends_with(b"\n") {
        out.write_all(b"\n")?;
    }
    out.flush()
}

fn print_refusal(situation: Situation<'_>, report: &Report, refusal: &Refusal) -> io::Result<()> {
    let reason = refusal.reason;
    print_line("reason", &format!("{} ({})", reason.as_str(), refusal.status().as_u16()))?;
    if let Some(rule) = &refusal.rule {
        print_line("rule", rule)?;
    }
    print_line("because", &refusal.message)?;
    if reason == Reason::HostNotAllowed && report.permit.is_some() {
        print_line("unless", "a person approves it, by `unknown_hosts = \"ask\"`")?;
    }
    let is_about_host = matches!(reason, Reason::HostNotAllowed | Reason::AddressNotAllowed);
    let remedy = match report
        .target
        .as_ref()
        .filter(|target| is_about_host && target.host.is_loopback() && !localhost::is_localhost(&target.host))
    {
        Some(local) => Some(advice::for_local_service(situation, &local.host, local.port).to_string()),
        None => report.remedy(situation, refusal, &report.path),
    };
    remedy.map_or(Ok(()), |remedy| print_line("remedy", &remedy))
}

fn print_line(label: &str, text: &str) -> io::Result<()> {
    print(format_args!("{:11}{}", format!("{label}:"), plain(text)))
}

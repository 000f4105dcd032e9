//! git's smart HTTP protocol, as gitprotocol-http(5) and gitprotocol-pack(5) define it.

use http::{HeaderValue, Method, header::CONTENT_ENCODING};
use keyweir_config::{
    policy::Provider,
    protocol::Protocol,
    refusal::{Reason, Refusal},
    slashed::Slashed,
};

use super::{Next, Notes, Question, as_strs, lfs};
use crate::text::label;

/// Room for about 30,000 refs in one push.
const MAX_COMMAND_BYTES: usize = 4 << 20;
/// The types of git's two bodies. Under another, a forge could take one for a call to its API at a path that ends alike.
pub const FETCH_TYPE: &str = "application/x-git-upload-pack-request";
pub const PUSH_TYPE: &str = "application/x-git-receive-pack-request";
/// A packet of the plain side band holds 1000 bytes, with its length and its band.
const BAND_PAYLOAD: usize = 995;
/// The refs of a refused push that get the whole message, so that the report is no larger than the commands.
const MAX_EXPLAINED: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Push {
    /// Each ref, and whether it is deleted.
    pub updates: Vec<(String, bool)>,
    capabilities: Vec<String>,
    /// How much of the body has been read as whole packets.
    read: usize,
}

pub(super) fn check_head(question: &Question<'_>, segments: &[String], notes: &mut Notes) -> Result<Next, Refusal> {
    let (segments, query) = (as_strs(segments), question.query.unwrap_or_default());
    if let Some((repository, endpoint)) = lfs::route(question.method, &segments) {
        return lfs::check_head(question, repository, endpoint, notes);
    }
    // git sends no other query, and a server might take a repository or a service from one.
    let (repository, writes, next) = match (&segments[..], question.method, query) {
        ([repository @ .., "info", "refs"], &Method::GET, "" | "service=git-upload-pack") => {
            (repository, false, Next::Nothing)
        }
        ([repository @ .., "git-upload-pack"], &Method::POST, "") => (repository, false, Next::Fetch),
        ([repository @ .., "info", "refs"], &Method::GET, "service=git-receive-pack") => {
            (repository, true, Next::Nothing)
        }
        ([repository @ .., "git-receive-pack"], &Method::POST, "") => (repository, true, Next::PushCommands),
        _ => return check_other(question),
    };
    check_repository(question.provider, &repository.join("/"), writes, notes)?;
    // A server that does not know an encoding would read other commands than the gateway. All of them know gzip.
    let is_gzip = |name: &HeaderValue| name == "gzip" || name == "x-gzip";
    if next == Next::PushCommands && !question.headers.get_all(CONTENT_ENCODING).iter().all(is_gzip) {
        return Err(Reason::UnreadableBody.refuse("a push is read only if it is plain or gzipped"));
    }
    Ok(next)
}

/// The only body that is read whole is that of a Git LFS batch.
pub(super) fn check_body(
    question: &Question<'_>,
    segments: &[String],
    body: &[u8],
    notes: &mut Notes,
) -> Result<(), Refusal> {
    match lfs::route(question.method, &as_strs(segments)) {
        Some((repository, _)) => lfs::check_batch(question, repository, body, notes),
        None => Err(Reason::UnreadableBody.refuse("this request takes no body")),
    }
}

/// What to do about a foreign credential in a request of git's. CI systems leave their token in the checkout.
pub fn advice_on_own_login(path: &str) -> Option<&'static str> {
    let is_git = path.ends_with("/info/refs") || path.ends_with("-pack") || path.contains("/info/lfs/");
    is_git.then_some(
        "If git's settings have an `extraheader`, as CI systems leave in a checkout, remove it: \
         `git config --show-origin --name-only --get-regexp extraheader` shows its file and key, and \
         `git config --file FILE --unset-all KEY` removes it",
    )
}

/// Endpoints that the user allows beside git's own belong to no repository, so `read` could not hold them.
fn check_other(question: &Question<'_>) -> Result<Next, Refusal> {
    if question.provider.rules.read.is_none() && question.is_read() {
        return Ok(Next::Nothing);
    }
    Err(Reason::EndpointNotAllowed
        .refuse(format!(
            "`{}` takes only git's own requests; a second provider, with no dialect, can allow others",
            question.provider.name
        ))
        .by_rule("dialect"))
}

/// A repository in `pull_requests` passes here. The caller then holds the write to what that grant covers.
pub fn check_repository(provider: &Provider, name: &str, writes: bool, notes: &mut Notes) -> Result<(), Refusal> {
    let (rules, name) = (&provider.rules, name.strip_suffix("/.git").or(name.strip_suffix(".git")).unwrap_or(name));
    notes.subject.repository = Some(name.into());
    let is_writable = is_listed(provider, &rules.write, name) || is_listed(provider, &rules.pull_requests, name);
    if is_writable || (!writes && rules.read.as_deref().is_none_or(|read| is_listed(provider, read, name))) {
        return Ok(());
    }
    Err(not_listed(provider, if writes { "write" } else { "read" }, name))
}

/// Refuses a repository that `write` itself does not list.
pub(super) fn check_write_list(provider: &Provider, name: &str) -> Result<(), Refusal> {
    if is_listed(provider, &provider.rules.write, name) { Ok(()) } else { Err(not_listed(provider, "write", name)) }
}

fn is_listed(provider: &Provider, list: &[Slashed], name: &str) -> bool {
    // On a server of plain directories, another case is another repository.
    let ignores_case = provider.rules.protocol() == Some(Protocol::Github);
    list.iter().any(|pattern| if ignores_case { pattern.matches_ignoring_case(name) } else { pattern.matches(name) })
}

fn not_listed(provider: &Provider, key: &str, name: &str) -> Refusal {
    let message = format!("the repository {} is not in the `{key}` list of `{}`", label(name), provider.name);
    Reason::RepositoryNotAllowed.refuse(message).by_rule(key)
}

pub(super) fn is_valid_ref(name: &str) -> bool {
    let is_odd = |part: &str| part.is_empty() || part.starts_with('.') || part.contains("..");
    !name.split('/').any(is_odd) && !name.contains(|letter: char| letter.is_control() || " ~^:?*[\\".contains(letter))
}

pub fn check_ref(provider: &Provider, name: &str, deletes: bool) -> Result<(), Refusal> {
    let (rules, shown) = (&provider.rules, label(name));
    if !is_valid_ref(name) || !rules.push.iter().any(|pattern| pattern.matches(name)) {
        Err(Reason::RefNotAllowed
            .refuse(format!("{shown} is not in the `push` list of `{}`", provider.name))
            .by_rule("push"))
    } else if deletes && !rules.delete_refs {
        Err(Reason::RefNotAllowed
            .refuse(format!("deleting {shown} needs `delete_refs` in `{}`", provider.name))
            .by_rule("delete_refs"))
    } else {
        Ok(())
    }
}

impl Push {
    /// Call it with all of the body so far, until it returns true: the commands have ended.
    pub fn read(&mut self, body: &[u8]) -> Result<bool, Refusal> {
        let unreadable = |why: &str| Reason::UnreadableBody.refuse(format!("the push cannot be read: {why}"));
        while let Some(digits) = body.get(self.read..self.read + 4) {
            let mut length = [0; 2];
            hex::decode_to_slice(digits, &mut length).map_err(|_| unreadable("a packet has no length"))?;
            let end = match usize::from(u16::from_be_bytes(length)) {
                0 => return Ok(true),
                1..=4 => return Err(unreadable("a packet is empty")),
                length => self.read + length,
            };
            if end > MAX_COMMAND_BYTES {
                return Err(Reason::TooLarge.refuse("a push's commands are at most 4 MiB"));
            }
            let Some(line) = body.get(self.read + 4..end) else { break };
            self.command(str::from_utf8(line).map_err(|_| unreadable("a ref is not UTF-8"))?).map_err(unreadable)?;
            self.read = end;
        }
        Ok(false)
    }

    /// The length of the commands that have been read, without the packet that ends them.
    pub fn commands_length(&self) -> usize {
        self.read
    }

    /// One refused ref refuses the whole push, since the pack is not taken apart.
    pub fn check(&self, provider: &Provider) -> Result<(), Refusal> {
        self.check_options()?;
        self.updates.iter().try_for_each(|(name, deletes)| check_ref(provider, name, *deletes))
    }

    /// Hosts act on options: some merge the pushed branch into another.
    pub(super) fn check_options(&self) -> Result<(), Refusal> {
        if self.has("push-options") {
            return Err(Reason::RefNotAllowed.refuse("push options could move other refs, so they are not sent"));
        }
        Ok(())
    }

    /// A report that git prints as a remote rejection of each ref. `None` if the client asked for no report.
    pub fn rejection(&self, why: &str) -> Option<Vec<u8>> {
        let packet = |payload: &[u8]| [format!("{:04x}", payload.len() + 4).as_bytes(), payload].concat();
        let mut report = packet(b"unpack ok\n");
        let why = why.replace(char::is_control, " ");
        for (place, (name, _)) in self.updates.iter().filter(|(name, _)| name.len() < 4096).enumerate() {
            let why = if place < MAX_EXPLAINED { &why } else { "keyweir: refused with the others" };
            report.extend(packet(format!("ng {name} {why}\n").as_bytes()));
        }
        report.extend(b"0000");
        if self.has("side-band-64k") || self.has("side-band") {
            report =
                report.chunks(BAND_PAYLOAD).flat_map(|part| packet(&[&[1], part].concat())).chain(*b"0000").collect();
        }
        (self.has("report-status") || self.has("report-status-v2")).then_some(report)
    }

    fn command(&mut self, line: &str) -> Result<(), &'static str> {
        let line = line.strip_suffix('\n').unwrap_or(line);
        let (command, capabilities) = line.split_once('\0').unwrap_or((line, ""));
        // git stops at a second NUL, and would find a capability where this finds another word.
        if capabilities.contains(char::is_control) {
            return Err("its capabilities hold a control character");
        }
        if self.capabilities.len() + capabilities.split_whitespace().count() > 64 {
            return Err("it has too many capabilities");
        }
        self.capabilities.extend(capabilities.split_whitespace().map(Into::into));
        let is_id = |id: &str| matches!(id.len(), 40 | 64) && id.bytes().all(|digit| digit.is_ascii_hexdigit());
        match command.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["shallow", id] if is_id(id) => {}
            [old, new, name] if is_id(old) && is_id(new) => {
                self.updates.push((name.into(), new.bytes().all(|digit| digit == b'0')))
            }
            ["push-cert"] => return Err("it is signed"),
            _ => return Err("a command is not two ids and a ref"),
        }
        Ok(())
    }

    fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|own| own.split('=').next() == Some(capability))
    }
}

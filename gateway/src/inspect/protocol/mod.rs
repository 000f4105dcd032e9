//! A coding agent's other traffic: git, GitHub, package registries and MCP. Nothing here does I/O.

pub mod git;
pub mod github;
pub mod graphql;
mod json;
pub mod lfs;
pub mod links;
pub mod mcp;
pub mod pull_requests;
pub mod registry;
pub mod remotes;

use http::{HeaderMap, Method};
use keyweir_config::{
    host::Host,
    path::Path,
    policy::Provider,
    protocol::Protocol,
    refusal::{Reason, Refusal},
};
use serde_json::Value;

pub use crate::audit::record::Subject;

/// A request that a provider's `allow` rules have let through.
#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub provider: &'a Provider,
    pub protocol: Protocol,
    pub method: &'a Method,
    pub host: &'a Host,
    pub path: &'a Path<'a>,
    pub query: Option<&'a str>,
    pub headers: &'a HeaderMap,
}

/// What must still be looked at, once the head has passed.
#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    Nothing,
    /// The whole body, by [`Question::check_body`].
    Body,
    /// Nothing, but the server must take the body for that of a fetch.
    Fetch,
    /// The commands at the head of a push.
    PushCommands,
    /// The reply, which is this package's index.
    Index(String),
    /// The age of this version or file of this package.
    Age {
        package: String,
        item: String,
    },
}

/// What was learned of a request, also where it is refused.
#[derive(Clone, Default)]
pub struct Notes {
    pub subject: Subject,
    /// A push's commands, which a refusal must answer one by one.
    pub push: Option<git::Push>,
    /// The id that a JSON-RPC error must carry; for a batch, a list of them.
    pub call_id: Option<Value>,
    pub lists_tools: bool,
    /// The verdict turns on how old a version is, which only the registry knows.
    pub depends_on_age: bool,
    /// The reply may link to pages that `read` would refuse.
    pub has_pages: bool,
    /// The request is for a file, so the reply may redirect to a storage host.
    pub may_redirect: bool,
    /// For a batch request of Git LFS: what it asks for.
    pub lfs_batch: Option<lfs::Operation>,
    /// The ids that mutations change. Each must belong to a repository in `pull_requests`, which only GitHub knows.
    pub mutation_targets: Vec<String>,
}

impl Question<'_> {
    pub fn check_head(&self, notes: &mut Notes) -> Result<Next, Refusal> {
        self.ask_each_layer(notes, |question, notes| question.check_head_in_layer(notes))
    }

    pub fn check_body(&self, body: &[u8], notes: &mut Notes) -> Result<(), Refusal> {
        self.ask_each_layer(notes, |question, notes| question.check_body_in_layer(body, notes))
    }

    /// Puts the question to the profile's rules, and then to those of the session's `narrow`, if it has any.
    fn ask_each_layer<T>(
        &self,
        notes: &mut Notes,
        ask: impl Fn(&Question<'_>, &mut Notes) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let earlier_notes = notes.clone();
        self.provider.check_layers(|provider| {
            // Each layer notes the same facts anew. Only the checks that a layer still wants made are kept.
            let mutation_targets = std::mem::take(&mut notes.mutation_targets);
            *notes = Notes { mutation_targets, ..earlier_notes.clone() };
            ask(&Question { provider, ..*self }, notes)
        })
    }

    fn check_head_in_layer(&self, notes: &mut Notes) -> Result<Next, Refusal> {
        match self.protocol {
            Protocol::Git => git::check_head(self, &self.segments()?, notes),
            Protocol::Github => github::check_head(self, &self.segments()?, notes),
            Protocol::Mcp => Ok(Next::Body),
            _ => registry::check_head(self, notes),
        }
    }

    fn check_body_in_layer(&self, body: &[u8], notes: &mut Notes) -> Result<(), Refusal> {
        match self.protocol {
            Protocol::Git => git::check_body(self, &self.segments()?, body, notes),
            Protocol::Github => github::check_body(self, &self.segments()?, body, notes),
            Protocol::Mcp => mcp::check_body(self, body, notes),
            _ => Ok(()),
        }
    }

    /// The path with every slash taken as one. A name must not depend on how a server reads `;`, `%25` or `//`.
    fn segments(&self) -> Result<Vec<String>, Refusal> {
        let ambiguous = || Reason::BadPath.refuse("servers differ on what this path names");
        let joined = self.path.unanimous(|segments| segments.join(&b'/')).ok_or_else(ambiguous)?;
        let joined = String::from_utf8(joined).map_err(|_| ambiguous())?;
        Ok(joined.strip_suffix('/').unwrap_or(&joined).split('/').map(Into::into).collect())
    }

    fn is_read(&self) -> bool {
        matches!(*self.method, Method::GET | Method::HEAD)
    }
}

fn as_strs(segments: &[String]) -> Vec<&str> {
    segments.iter().map(String::as_str).collect()
}

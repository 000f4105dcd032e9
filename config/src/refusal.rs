//! Why a request was not carried out.

use std::borrow::Cow;

use http::StatusCode;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    pub reason: Reason,
    /// What was refused and by which rule, for the operator. It never holds a secret.
    pub message: String,
    /// What the workload is told instead, where the message holds what only the operator may know.
    pub public_message: Option<&'static str>,
    pub rule: Option<String>,
    /// The address that was refused, for the operator.
    pub address: Option<std::net::IpAddr>,
    pub retry_after: Option<std::time::Duration>,
    /// The provider's own code for a request that its clients then send again in another form.
    pub error_code: Option<Box<str>>,
}

macro_rules! reasons {
    ($($variant:ident $name:literal $status:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Reason { $($variant,)* }

        impl Reason {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn status(self) -> StatusCode {
                let code = match self { $(Self::$variant => $status,)* };
                StatusCode::from_u16(code).unwrap_or(StatusCode::FORBIDDEN)
            }
        }
    };
}

reasons! {
    BadPath "bad_path" 400,
    BadHost "bad_host" 400,
    UnreadableBody "unreadable_body" 400,
    HostNotAllowed "host_not_allowed" 403,
    EndpointNotAllowed "endpoint_not_allowed" 403,
    AddressNotAllowed "address_not_allowed" 403,
    ForeignCredential "foreign_credential" 403,
    ServerTool "server_tool" 403,
    RemoteContent "remote_content" 403,
    ModelNotAllowed "model_not_allowed" 403,
    RepositoryNotAllowed "repository_not_allowed" 403,
    RefNotAllowed "ref_not_allowed" 403,
    PackageNotAllowed "package_not_allowed" 403,
    VersionTooNew "version_too_new" 403,
    ToolNotAllowed "tool_not_allowed" 403,
    StatementNotAllowed "statement_not_allowed" 403,
    CommandNotAllowed "command_not_allowed" 403,
    SecretInRequest "secret_in_request" 403,
    NotApproved "not_approved" 403,
    BudgetSpent "budget_spent" 403,
    UnknownSession "unknown_session" 407,
    SessionEnded "session_ended" 407,
    BodyTimeout "body_timeout" 408,
    TooLarge "too_large" 413,
    HostMismatch "host_mismatch" 421,
    WebsocketNotInspected "websocket_not_inspected" 426,
    RateLimited "rate_limited" 429,
    ClientClosed "client_closed" 499,
    UpstreamDns "upstream_dns" 502,
    UpstreamConnect "upstream_connect" 502,
    UpstreamTls "upstream_tls" 502,
    UpstreamHostKey "upstream_host_key" 502,
    UnreadableReply "unreadable_reply" 502,
    UpstreamTimeout "upstream_timeout" 504,
    CredentialUnavailable "credential_unavailable" 503,
    AuditUnavailable "audit_unavailable" 503,
    StoreUnavailable "store_unavailable" 503,
}

impl Reason {
    pub fn refuse(self, message: impl Into<String>) -> Refusal {
        Refusal {
            reason: self,
            message: message.into(),
            public_message: None,
            rule: None,
            address: None,
            retry_after: None,
            error_code: None,
        }
    }

    /// Whether the same request might succeed later with no change to the rules.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::RateLimited | Self::BodyTimeout) || self.status().is_server_error()
    }
}

impl Refusal {
    /// Clients look for an `error_code` only in a 400.
    pub fn status(&self) -> StatusCode {
        if self.error_code.is_some() { StatusCode::BAD_REQUEST } else { self.reason.status() }
    }

    pub fn by_rule(self, rule: impl Into<String>) -> Self {
        Self { rule: Some(rule.into()), ..self }
    }

    pub fn with_public_message(self, message: &'static str) -> Self {
        Self { public_message: Some(message), ..self }
    }

    /// The message for the workload. It names no file and no secret store.
    pub fn for_workload(&self) -> Cow<'_, str> {
        match self.reason {
            Reason::CredentialUnavailable => without_locations(&self.message).into(),
            Reason::AuditUnavailable => "nothing is sent while the gateway cannot keep its records".into(),
            _ => self.public_message.unwrap_or(&self.message).into(),
        }
    }
}

/// A chain of causes, without those that name a secret's source, a path or a host. What a secret store itself has
/// said is left out too, since it may name anything.
fn without_locations(causes: &str) -> String {
    let is_remote_store = |cause: &&str| cause.contains("vault:") || cause.contains("aws-sm:");
    let is_location = |cause: &&str| {
        cause.contains(['/', '.', '@', '[']) || ["env:", "file:", "exec:"].iter().any(|scheme| cause.contains(scheme))
    };
    let causes = causes.split(": ").take_while(|cause| !is_remote_store(cause));
    causes.filter(|cause| !is_location(cause)).collect::<Vec<_>>().join(": ")
}

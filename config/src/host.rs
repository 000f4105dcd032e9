//! Host names and addresses, normalised once, and the patterns that match them.

use std::{
    borrow::Cow,
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    str::FromStr,
    sync::Arc,
};

/// A lower-case DNS name without a final dot, or an address in its one canonical form.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Host {
    Name(Arc<str>),
    Address(IpAddr),
}

/// A host and the port beside it, if one was written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Authority {
    pub host: Host,
    pub port: Option<u16>,
}

/// An entry of `hosts`: `name`, `*.name` or an address, each with an optional port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPattern {
    pub host: Host,
    pub below: bool,
    pub port: Option<u16>,
}

impl Host {
    /// The names above this one, nearest first.
    pub fn parents(&self) -> impl Iterator<Item = &str> {
        let name = match self {
            Self::Name(name) => name,
            Self::Address(_) => "",
        };
        name.match_indices('.').map(|(dot, _)| &name[dot + 1..])
    }

    /// Whether it means this machine, wherever it is said.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Name(name) => name.rsplit('.').next() == Some("localhost"),
            Self::Address(address) => address.is_loopback(),
        }
    }

    /// As it is displayed.
    pub fn as_text(&self) -> Cow<'_, str> {
        match self {
            Self::Name(name) => Cow::Borrowed(name),
            Self::Address(_) => self.to_string().into(),
        }
    }

    /// Without the brackets that an IPv6 address has in a URL.
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.to_string(),
            Self::Address(address) => address.to_string(),
        }
    }
}

impl HostPattern {
    /// Without a port of its own, the pattern matches every port.
    pub fn matches_at(&self, host: &Host, port: u16) -> bool {
        self.matches(host) && self.port.is_none_or(|own| own == port)
    }

    /// As in a provider's `hosts`: without a port of its own, the pattern stands for ports 80 and 443.
    pub fn lists(&self, host: &Host, port: u16) -> bool {
        self.matches(host) && self.port.map_or(matches!(port, 80 | 443), |own| own == port)
    }

    pub fn matches(&self, host: &Host) -> bool {
        match &self.host {
            Host::Name(name) if self.below => host.parents().any(|parent| parent == &**name),
            exact => exact == host,
        }
    }
}

impl From<IpAddr> for Host {
    fn from(address: IpAddr) -> Self {
        Self::Address(address.to_canonical())
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(inner) = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            let address: Ipv6Addr = inner.parse().map_err(|_| "the brackets do not hold an IPv6 address")?;
            return Ok(IpAddr::V6(address).into());
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        if let Ok(address) = name.parse::<Ipv4Addr>() {
            return Ok(IpAddr::V4(address).into());
        }
        if !name.is_ascii() {
            return Err("a host name is ASCII: write an international name in its xn-- form".into());
        }
        if name.len() > 253 || !name.split('.').all(is_label) {
            return Err("a host name has up to 253 letters, digits, `-` and `_`, with up to 63 between two dots".into());
        }
        let name = name.to_ascii_lowercase();
        // Resolvers read `127.1`, `0x7f000001` and the like as addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let hex = last.strip_prefix("0x").is_some_and(|digits| digits.bytes().all(|b| b.is_ascii_hexdigit()));
        if hex || last.bytes().all(|b| b.is_ascii_digit()) {
            return Err("write an IPv4 address as four decimal numbers".into());
        }
        Ok(Self::Name(name.into()))
    }
}

impl FromStr for Authority {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((host, port)) = text.rsplit_once(':').filter(|_| !text.ends_with(']')) else {
            return Ok(Self { host: text.parse()?, port: None });
        };
        if host.contains(':') && !host.starts_with('[') {
            return Err("write an IPv6 address in brackets, as in [2001:db8::1]:443".into());
        }
        match port.parse() {
            Ok(number @ 1..) if !port.starts_with('+') => Ok(Self { host: host.parse()?, port: Some(number) }),
            _ => Err("a port is a number from 1 to 65535".into()),
        }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.parse::<ipnet::IpNet>().is_ok() {
            return Err("this is a network where a host belongs: list each name or address".into());
        }
        if text.contains([',', ';']) || text.split_whitespace().nth(1).is_some() {
            return Err(
                "these are several hosts: put each in quotes of its own, as in [\"a.example\", \"b.example\"]".into()
            );
        }
        if text.starts_with('.') {
            return Err(format!("the names below a domain are written \"*{text}\""));
        }
        if text.contains('/') {
            let rest = text.split_once("://").map_or(text, |(_, rest)| rest);
            let host = rest.split('/').next().unwrap_or_default().rsplit('@').next().unwrap_or_default();
            return Err(format!("this is a URL where a host belongs: write \"{host}\"; paths go in `allow`"));
        }
        let name = text.strip_prefix("*.");
        if name.unwrap_or(text).contains('*') {
            return Err("`*` stands only at the start of a host, as in \"*.example.com\"".into());
        }
        let Authority { host, port } = name.unwrap_or(text).parse()?;
        if name.is_some() && matches!(host, Host::Address(_)) {
            return Err("`*.` goes before a name, not an address".into());
        }
        Ok(Self { host, below: name.is_some(), port })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Address(IpAddr::V4(address)) => address.fmt(f),
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.below { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

crate::from_text!(HostPattern);
crate::to_text!(HostPattern);

fn is_label(label: &str) -> bool {
    (1..=63).contains(&label.len())
        && !label.starts_with('-')
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
}

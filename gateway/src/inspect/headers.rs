//! Reading headers as servers do.

use http::{HeaderMap, HeaderName};

/// The items of a header that is a list, over all its lines.
pub fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a str> + use<'a> {
    headers.get_all(name).into_iter().flat_map(|value| value.to_str().unwrap_or("?").split(',')).map(str::trim)
}

/// Whether a header has one of the `known` names. CGI and the frameworks that descend from it read `_` as `-`.
#[inline]
pub fn is_among(known: &[&str], name: &HeaderName) -> bool {
    let name = name.as_str();
    let is_same = |(known, own): (u8, u8)| known == own || (known, own) == (b'-', b'_');
    known.iter().any(|known| known.len() == name.len() && known.bytes().zip(name.bytes()).all(is_same))
}

/// Removes each header whose name `is_unwanted` picks.
pub fn remove_headers(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    for name in headers.keys().filter(|name| is_unwanted(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

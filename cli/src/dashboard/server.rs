//! Answers the browser.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Method, Request, Response, StatusCode};

use super::overview::Overview;
use super::page;
use super::search::Query;

const ASSETS: [(&str, &str, &str); 3] = [
    ("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/page.css", "text/css; charset=utf-8", include_str!("assets/page.css")),
    ("/page.js", "text/javascript; charset=utf-8", include_str!("assets/page.js")),
];

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; form-action 'self'; base-uri 'none'; \
                      frame-ancestors 'none'";

const HEADERS: [(HeaderName, &str); 6] = [
    (header::ALLOW, "GET, HEAD"),
    (header::CACHE_CONTROL, "no-store"),
    (header::CONTENT_SECURITY_POLICY, POLICY),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (HeaderName::from_static("cross-origin-resource-policy"), "same-origin"),
];

pub fn answer<B>(request: &Request<B>, overview: &Overview) -> Response<String> {
    let refuse = |status, why: &'static str| response(status, "text/plain; charset=utf-8", why);
    if !is_for_loopback(request.headers()) {
        return refuse(StatusCode::FORBIDDEN, "Open this page as 127.0.0.1 or localhost.\n");
    }
    if ![Method::GET, Method::HEAD].contains(request.method()) {
        return refuse(StatusCode::METHOD_NOT_ALLOWED, "The dashboard is read-only.\n");
    }
    let uri = request.uri();
    if uri.path() == "/" {
        let page = page::render(overview, &Query::parse(uri.query().unwrap_or_default()));
        return response(StatusCode::OK, "text/html; charset=utf-8", page.into_string());
    }
    match ASSETS.into_iter().find(|(path, ..)| *path == uri.path()) {
        Some((_, media_type, body)) => response(StatusCode::OK, media_type, body),
        None => refuse(StatusCode::NOT_FOUND, "The dashboard is at /.\n"),
    }
}

/// A site that points its own name at 127.0.0.1 would otherwise get to read the page. The port is
/// free, since a tunnel may change it.
fn is_for_loopback(headers: &HeaderMap) -> bool {
    let hosts: Vec<_> = headers.get_all(header::HOST).iter().map(HeaderValue::to_str).collect();
    let [Ok(host)] = hosts[..] else { return false };
    let with_port = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let name = with_port.map_or(host, |(name, _)| name);
    ["127.0.0.1", "localhost", "[::1]"].iter().any(|own| name.eq_ignore_ascii_case(own))
}

fn response(
    status: StatusCode,
    media_type: &'static str,
    body: impl Into<String>,
) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    let headers = HEADERS.into_iter().chain([(header::CONTENT_TYPE, media_type)]);
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

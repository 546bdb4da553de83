//! Errors in words for people. The client library's own text for some is Rust's debug form.

use std::error::Error;
use std::iter::successors;

use kube::client::AuthError;
use kube::core::Status;
use kube::runtime::watcher;

/// A proxy may answer with a whole web page.
const MAX_FOREIGN_ANSWER: usize = 200;

/// An error with its causes, each said once. Print this for any error that may hold one of `kube`.
pub fn describe_error(error: &(dyn Error + 'static)) -> String {
    let mut parts: Vec<String> = Vec::new();
    for layer in successors(Some(error), |it| (*it).source()) {
        if let Some(status) = status_of(layer) {
            parts.push(answer(status));
            break;
        }
        if let Some(AuthError::AuthExecRun { cmd, out }) = layer.downcast_ref() {
            let said = String::from_utf8_lossy(&out.stderr);
            let failure = format!("the credential plugin {cmd} failed ({})", out.status);
            parts.extend([failure, said.trim().into()]);
            break;
        }
        let text = layer.to_string();
        if !only_wraps(layer) && !parts.last().is_some_and(|last| last.contains(&text)) {
            parts.push(text);
        }
    }
    parts.retain(|part| !part.is_empty());
    parts.join(": ")
}

/// Whether the API server refused because no role allows the request.
pub fn lacks_right(error: &(dyn Error + 'static)) -> bool {
    let mut layers = successors(Some(error), |it| (*it).source());
    layers.find_map(status_of).and_then(missing_right).is_some()
}

fn status_of<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a Status> {
    match (error.downcast_ref(), error.downcast_ref()) {
        (Some(kube::Error::Api(status)), _) | (_, Some(watcher::Error::WatchError(status))) => {
            Some(status)
        }
        _ => None,
    }
}

/// Whether it adds only the name of a type to its cause.
fn only_wraps(error: &(dyn Error + 'static)) -> bool {
    use kube::Error::{Auth, HttpError, HyperError, Service};
    matches!(error.downcast_ref(), Some(Auth(_) | HttpError(_) | HyperError(_) | Service(_)))
        || (error.is::<watcher::Error>() && error.source().is_some())
}

/// The authorizer's words name the user, the verb, the resource and the scope.
fn missing_right(status: &Status) -> Option<&str> {
    let (_, words) = status.message.split_once("forbidden: ")?;
    (status.code == 403 && words.starts_with("User ")).then_some(words)
}

fn answer(status: &Status) -> String {
    match missing_right(status) {
        Some(words) => words.into(),
        None if status.code == 401 => "the API server does not accept the credentials".into(),
        // The library makes up a status of this reason for any other body.
        None if status.message.is_empty() || status.reason == "Failed to parse error data" => {
            let body = status.message.split_whitespace().collect::<Vec<_>>().join(" ");
            let body = &body[..body.floor_char_boundary(MAX_FOREIGN_ANSWER)];
            format!("the API server answers {} {body}", status.code).trim_end().into()
        }
        None => status.message.clone(),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{ExitStatus, Output};

    use super::*;

    fn refusal(code: u16, reason: &str, message: &str) -> kube::Error {
        kube::Error::Api(Status::failure(message, reason).with_code(code).boxed())
    }

    #[test]
    fn f43_a_denial_is_the_missing_right_however_it_is_wrapped() {
        let right =
            r#"User "ann" cannot list resource "pods" in API group "" at the cluster scope"#;
        let denial = || refusal(403, "Forbidden", &format!("pods is forbidden: {right}"));
        let kube::Error::Api(status) = denial() else { unreachable!() };
        let errors: [&(dyn Error + 'static); 3] = [
            &denial(),
            &watcher::Error::InitialListFailed(denial()),
            &watcher::Error::WatchError(status),
        ];
        for error in errors {
            assert_eq!((&*describe_error(error), lacks_right(error)), (right, true));
        }
    }

    #[test]
    fn f43_no_other_failure_prints_a_debug_form_or_blames_a_role() {
        let page = format!("<html>\n  <b>Bad Gateway</b>{}", "é".repeat(999));
        let out = Output {
            status: ExitStatus::from_raw(1 << 8),
            stdout: "a token".into(),
            stderr: "log in again\n".into(),
        };
        let plugin = AuthError::AuthExecRun { cmd: "login".into(), out: out.into() };
        let policy = "nodes \"n1\" is forbidden: a policy denies it";
        let cases = [
            (refusal(403, "Forbidden", policy), policy),
            (refusal(401, "Unauthorized", "Unauthorized"), "the API server does not accept the"),
            (refusal(503, "", ""), "the API server answers 503"),
            (
                refusal(502, "Failed to parse error data", &page),
                "the API server answers 502 <html> <b>",
            ),
            (kube::Error::Service("no route".into()), "no route"),
            (
                kube::Error::Auth(plugin),
                "the credential plugin login failed (exit status: 1): log in again",
            ),
        ];
        for (error, start) in cases {
            let text = describe_error(&error);
            assert!(text.starts_with(start) && text.len() < 250 && !text.contains('{'), "{text}");
            assert!(!lacks_right(&error), "{text}");
        }
    }
}

//! Headless Chromium, driven over WebDriver.

use std::path::PathBuf;
use std::process::Command;

use bytes::Bytes;
use dev_cluster::Process;
use gpu_dra_e2e::{Unavailable, prelude::*};
use http::{Method, Request, Response, header};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

const FLAGS: [&str; 10] = [
    "--headless",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    // Chromium ends when this pipe closes, and so with its driver.
    "--remote-debugging-pipe",
];

pub struct Browser {
    world: World,
    address: String,
    session: String,
    _driver: Process,
}

impl Browser {
    pub async fn start(world: &World) -> Result<Self> {
        let mut command = Command::new(program("chromedriver")?);
        let dir = world.cluster().dir();
        command.arg("--port=0").env("HOME", dir).env("TMPDIR", dir);
        let mut flags = FLAGS.to_vec();
        flags.extend(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
        let capabilities = json!({"capabilities": {"alwaysMatch": {
            "goog:chromeOptions": {"binary": program("chromium")?, "args": flags},
            "goog:loggingPrefs": {"browser": "ALL"},
        }}});

        let driver = world.cluster().spawn(&format!("browser-{}", world.namespace()), &command)?;
        let listening = world.until("ChromeDriver to listen", async || {
            let log = driver.log();
            let (_, rest) = log.split_once("successfully on port ").context("it does not")?;
            Ok(format!("127.0.0.1:{}", rest.split_once('.').context("it does not")?.0))
        });
        let address = driver.while_running(listening).await?;
        let mut browser =
            Self { world: world.clone(), address, session: "/session".into(), _driver: driver };
        let session = browser.call("", capabilities).await?;
        browser.session += &format!("/{}", session["sessionId"].as_str().context("no session")?);
        browser.resize(1400, 900).await?;
        Ok(browser)
    }

    pub async fn open(&self, url: &str) -> Result<()> {
        self.call("/url", json!({"url": url})).await.map(drop)
    }

    /// Loads the page anew, with this search of plain letters.
    pub async fn open_search(&self, search: &str) -> Result<()> {
        let origin = self.read("html", "location.origin").await?;
        self.open(&format!("{}/?q={search}", origin.as_str().context("no origin")?)).await
    }

    /// Presses Back, and again while the search is only the start of the one that it left: a
    /// pause in typing makes an entry too.
    pub async fn back_to(&self, search: &str) -> Result<()> {
        let present = async || {
            let search = self.read("html", "new URLSearchParams(location.search).get('q')").await?;
            anyhow::Ok(search.as_str().unwrap_or_default().to_owned())
        };
        let left = present().await?;
        for _ in 0..3 {
            self.call("/back", json!({})).await?;
            match present().await? {
                reached if reached == search => return Ok(()),
                reached => ensure!(left.starts_with(&reached), "Back leads to {reached:?}"),
            }
        }
        bail!("each key of {left:?} has made an entry in the history")
    }

    pub async fn has_title(&self, title: &str) -> Result<()> {
        let is_shown = async || {
            let shown = self.read("html", "document.title").await?;
            ensure!(shown == title, "it is {shown}");
            Ok(())
        };
        self.world.until(&format!("the title to be {title:?}"), is_shown).await
    }

    /// The value of a JavaScript expression, in which `all` lists what the CSS `selector` selects.
    pub async fn read(&self, selector: &str, expression: &str) -> Result<Value> {
        let script = format!(
            "const all = [...document.querySelectorAll(arguments[0])]; return {expression}"
        );
        self.call("/execute/sync", json!({"script": script, "args": [selector]})).await
    }

    /// The text of each visible element that `selector` selects, with its white space collapsed.
    pub async fn texts(&self, selector: &str) -> Result<Vec<String>> {
        let texts = "all.filter(it => it.checkVisibility()).map(it => it.innerText)";
        let texts: Vec<String> = serde_json::from_value(self.read(selector, texts).await?)?;
        Ok(texts.iter().map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ")).collect())
    }

    /// Waits until `selector` selects one element for each of `parts`, and each holds its part.
    pub async fn shows(&self, selector: &str, parts: &[&str]) -> Result<()> {
        let shown = async || {
            let texts = self.texts(selector).await?;
            let agree = texts.iter().zip(parts).all(|(text, part)| text.contains(part));
            ensure!(agree && texts.len() == parts.len(), "it shows {texts:#?}");
            Ok(())
        };
        self.world.until(&format!("{selector} to show {parts:?}"), shown).await
    }

    pub async fn click(&self, selector: &str) -> Result<()> {
        self.act(selector, "click", json!({})).await
    }

    /// Types over what the field holds.
    pub async fn type_in(&self, selector: &str, text: &str) -> Result<()> {
        const SELECT_ALL_AND_DELETE: &str = "\u{e009}a\u{e000}\u{e003}";
        self.act(selector, "value", json!({"text": format!("{SELECT_ALL_AND_DELETE}{text}")})).await
    }

    pub async fn resize(&self, width: u32, height: u32) -> Result<()> {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", size).await
    }

    /// `light` or `dark`.
    pub async fn prefer(&self, scheme: &str) -> Result<()> {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        self.devtools("Emulation.setEmulatedMedia", json!({"features": features})).await
    }

    /// Saves `target/screenshots/NAME.png`.
    pub async fn screenshot(&self, name: &str) -> Result<()> {
        let encoded = self.send(Method::GET, "/screenshot", String::new()).await?;
        let png: k8s_openapi::ByteString = serde_json::from_value(encoded)?;
        let dir = gpu_dra_e2e::manifests::repository().join("target/screenshots");
        std::fs::create_dir_all(&dir)?;
        Ok(std::fs::write(dir.join(name).with_extension("png"), png.0)?)
    }

    /// What the console has got since the last call: errors, and all that the policy has blocked.
    pub async fn complaints(&self) -> Result<Value> {
        self.call("/se/log", json!({"type": "browser"})).await
    }

    async fn act(&self, selector: &str, action: &str, body: Value) -> Result<()> {
        let found = self.call("/element", json!({"using": "css selector", "value": selector}));
        let found = found.await?;
        let id = found.as_object().and_then(|it| it.values().next()?.as_str()).context("no id")?;
        self.call(&format!("/element/{id}/{action}"), body).await.map(drop)
    }

    async fn devtools(&self, command: &str, parameters: Value) -> Result<()> {
        let body = json!({"cmd": command, "params": parameters});
        self.call("/goog/cdp/execute", body).await.map(drop)
    }

    async fn call(&self, path: &str, body: Value) -> Result<Value> {
        self.send(Method::POST, path, body.to_string()).await
    }

    async fn send(&self, method: Method, path: &str, body: String) -> Result<Value> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.session));
        let request = request.header(header::HOST, &self.address).body(body)?;
        let response = exchange(&self.address, request).await?;
        let value = serde_json::from_slice::<Value>(response.body())?["value"].take();
        ensure!(response.status().is_success(), "WebDriver {path}: {}", value["message"]);
        Ok(value)
    }
}

/// Sends a request just as it is.
pub async fn exchange(address: &str, request: Request<String>) -> Result<Response<Bytes>> {
    let stream = TokioIo::new(TcpStream::connect(address).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let (head, body) = sender.send_request(request.map(Full::<Bytes>::from)).await?.into_parts();
    Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
}

fn program(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|dir| dir.join(name)).find(|it| it.is_file());
    let cause = || format!("{name} is not on PATH; install chromium and chromium-driver");
    Ok(found.ok_or_else(|| Unavailable(cause()))?)
}

//! Headless Chromium, driven by the WebDriver protocol, and unable to reach anything but loopback.

use std::path::PathBuf;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;

use crate::harness::*;

pub const TAB: &str = "\u{e004}";
pub const ENTER: &str = "\u{e007}";
pub const PHONE: (u32, u32) = (360, 740);
pub const DESKTOP: (u32, u32) = (1400, 900);

pub struct Browser {
    agent: ureq::Agent,
    session: String,
    pictures: PathBuf,
    _driver: Background,
}

impl Browser {
    pub fn start() -> Self {
        let (port, pictures, mut driver) = (free_port(), scratch("browser"), command("chromedriver"));
        driver.arg(format!("--port={port}"));
        let mut driver = Background::start(driver, &pictures.join("driver.log"));
        driver.prints("started successfully");
        let mut flags = vec![
            "--headless",
            "--disable-gpu",
            "--disable-background-networking",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            // With a pipe, it ends when its driver does.
            "--remote-debugging-pipe",
        ];
        flags.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wishes =
            json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "WARNING"}});
        let agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().new_agent();
        let mut browser =
            Self { agent, session: format!("http://127.0.0.1:{port}/session"), pictures, _driver: driver };
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wishes}}));
        browser.session += &format!("/{}", session.text("/sessionId"));
        browser.resize(DESKTOP);
        browser
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let reply = self.agent.post(format!("{}{path}", self.session)).send(body.to_string()).unwrap();
        let (status, text) = (reply.status(), reply.into_body().read_to_string().unwrap());
        assert!(status.is_success(), "{path} {body}: {text}");
        serde_json::from_str::<Value>(&text).unwrap()["value"].take()
    }

    fn devtools(&self, command: &str, params: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": params}))
    }

    pub fn resize(&self, (width, height): (u32, u32)) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn open(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    /// The value of a JavaScript expression.
    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// What can be seen in an element, or nothing if there is none.
    pub fn text(&self, selector: &str) -> String {
        self.value(&format!("document.querySelector({selector:?})?.innerText")).text("").to_owned()
    }

    #[track_caller]
    pub fn sees(&self, selector: &str, text: &str) {
        until(&format!("{selector} shows {text:?}"), || self.text(selector).contains(text));
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        let found = self.post("/element", json!({"using": "css selector", "value": selector}));
        let element = found.as_object().and_then(|it| it.values().next()).unwrap().text("");
        self.post(&format!("/element/{element}/click"), json!({}));
    }

    pub fn press(&self, keys: &str) {
        let strokes =
            keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|it| json!({"type": it, "value": key})));
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(strokes)}]}),
        );
    }

    /// Checks that nothing on the page is cut off or scrolls sideways, and keeps a picture of it.
    #[track_caller]
    pub fn fits(&self, name: &str) {
        let size = self.value("[innerWidth, document.documentElement.scrollHeight]");
        let clip = json!({"x": 0, "y": 0, "width": size[0], "height": size[1], "scale": 1});
        let picture =
            self.devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip}));
        let file = self.pictures.join(format!("{name}-{}.png", size[0]));
        std::fs::write(&file, STANDARD.decode(picture.text("/data")).unwrap()).unwrap();
        let too_wide = self.value(
            "[...document.querySelectorAll('html, body *:not(svg *, input)')]
                .filter(it => it.clientWidth > 0 && it.scrollWidth > it.clientWidth + 1)
                .map(it => it.outerHTML.slice(0, 80))",
        );
        assert_eq!(too_wide, json!([]), "see {}", file.display());
    }

    /// Errors of scripts, refusals by the content security policy and failed requests, since the last call.
    pub fn complaints(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"}))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = self.agent.delete(&self.session).call();
    }
}

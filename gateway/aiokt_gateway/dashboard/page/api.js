// The gateway's operations, over HTTP. No request stays open: all tabs of a browser share six connections.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

const TIMEOUT = 15_000;

// Services' own web apps share this origin, so the token is kept in memory and in no storage.
export class Gateway {
  #token;

  constructor(namespace, token) {
    this.namespace = namespace;
    this.#token = token;
  }

  in(namespace) {
    return new Gateway(namespace, this.#token);
  }

  // An operation that streams gives all its items, once it has ended.
  async ask(operation, args = {}, signal = null) {
    if (!/^[ -~]+$/.test(this.#token)) throw new Refusal(401, "that is not a token: it has odd characters");
    const [reply, text] = await this.#post(operation, args, signal);
    if (!reply.ok) throw new Refusal(reply.status, messageIn(text) ?? `the gateway answered ${reply.status}`);
    const isStream = reply.headers.get("content-type")?.includes("ndjson");
    return isStream
      ? text
          .split("\n")
          .filter(Boolean)
          .map((line) => JSON.parse(line))
      : JSON.parse(text);
  }

  async #post(operation, args, signal) {
    const timeout = AbortSignal.timeout(TIMEOUT);
    try {
      const reply = await fetch(`api/${encodeURIComponent(this.namespace)}/${operation}`, {
        method: "POST",
        headers: { "X-Aiokt-Token": this.#token, "Content-Type": "application/json" },
        body: JSON.stringify(args),
        signal: signal ? AbortSignal.any([signal, timeout]) : timeout,
      });
      return [reply, await reply.text()];
    } catch {
      throw new Error(timeout.aborted ? "the gateway does not answer" : "the gateway cannot be reached");
    }
  }
}

function messageIn(text) {
  try {
    return JSON.parse(text).message;
  } catch {
    return null; // a proxy's own page
  }
}

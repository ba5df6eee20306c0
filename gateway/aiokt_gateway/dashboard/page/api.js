// The gateway's operations, over HTTP.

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

  async ask(operation, args = {}) {
    return (await this.#post(operation, args, AbortSignal.timeout(TIMEOUT))).json();
  }

  async *follow(operation, args, signal) {
    const reply = await this.#post(operation, args, signal);
    const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (let read; !(read = await reader.read()).done; ) {
      const lines = (unfinished + read.value).split("\n");
      unfinished = lines.pop();
      yield* lines.map((line) => JSON.parse(line));
    }
  }

  async #post(operation, args, signal) {
    if (!/^[ -~]+$/.test(this.#token)) throw new Refusal(401, "that is not a token: it has odd characters");
    const reply = await fetch(`api/${encodeURIComponent(this.namespace)}/${operation}`, {
      method: "POST",
      headers: { "X-Aiokt-Token": this.#token, "Content-Type": "application/json" },
      body: JSON.stringify(args),
      signal,
    });
    if (reply.ok) return reply;
    const body = await reply.json().catch(() => ({}));
    throw new Refusal(reply.status, body.message ?? `the gateway answered ${reply.status}`);
  }
}

export function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

// Asking again and again, for as long as someone looks.

export const REFRESH = 2000;

const changes = new EventTarget();

// After an action, or on coming back to the tab.
export const refreshAll = () => changes.dispatchEvent(new Event("change"));

function pause(milliseconds, signal) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      changes.removeEventListener("change", end);
      signal.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, milliseconds);
    changes.addEventListener("change", end);
    signal.addEventListener("abort", end);
  });
}

// What a token may not ask is not asked again. What `isCostly` takes at most a tenth of the gateway's time.
export async function poll(signal, { ask, take, fail, every = REFRESH, isCostly = false }) {
  while (!signal.aborted) {
    const began = performance.now();
    const outcome = await ask().then(
      (answer) => ({ answer }),
      (error) => ({ error }),
    );
    if (signal.aborted) return;
    try {
      if (outcome.error) throw outcome.error;
      take(outcome.answer);
    } catch (error) {
      outcome.error = error; // a fault in drawing, too, must not leave old data looking new
      fail(error);
    }
    if (outcome.error?.status === 403) return;
    const rest = isCostly ? Math.max(every, 9 * (performance.now() - began)) : every;
    await pause(outcome.error ? Math.min(every, 2 * REFRESH) : rest, signal);
  }
}

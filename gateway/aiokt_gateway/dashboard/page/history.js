// Turns a service's totals, read again and again, into rates and quantiles over time.

const KEPT_SECONDS = 600;
const LATENCY_SECONDS = 10; // over a shorter time, quantiles only flicker

// `counts` are cumulative. As in Prometheus, calls are taken to be spread evenly within a bucket.
function quantile(fraction, bounds, counts) {
  const rank = fraction * counts.at(-1);
  if (!rank) return null;
  const index = counts.findIndex((count) => count >= rank);
  if (index === bounds.length) return bounds.at(-1);
  const [lower, below] = [bounds[index - 1] ?? 0, counts[index - 1] ?? 0];
  return lower + ((bounds[index] - lower) * (rank - below)) / (counts[index] - below);
}

function total(replicas, field) {
  const values = replicas.map((replica) => replica.usage?.[field]).filter((value) => value != null);
  return values.length ? values.reduce((sum, value) => sum + value) : null;
}

export class History {
  points = [];
  #readings = [];

  add(time, bounds, figures) {
    const last = this.#readings.at(-1);
    if (last && (figures.calls < last.calls || time <= last.time)) this.#readings = []; // a new gateway
    const [oldest, previous] = [this.#readings[0], this.#readings.at(-1)];
    const rate = (field) => previous && (figures[field] - previous[field]) / (time - previous.time);
    const recent = figures.latency_counts.map((count, index) => count - (oldest?.latency_counts[index] ?? count));
    const { replicas } = figures;
    const gpus = replicas.filter((replica) => replica.usage?.gpu_utilization != null);
    this.points = this.points.filter((point) => time - KEPT_SECONDS <= point.time && point.time < time);
    this.points.push({
      time,
      calls: rate("calls"),
      errors: rate("errors"),
      p50: quantile(0.5, bounds, recent),
      p99: quantile(0.99, bounds, recent),
      running: figures.running,
      queued: figures.queued,
      ready: replicas.filter((replica) => replica.state === "ready").length,
      desired: figures.desired_replicas,
      cpu: total(replicas, "cpu"),
      memory: total(replicas, "memory"),
      gpu: gpus.length ? total(gpus, "gpu_utilization") / gpus.length : null,
      gpuMemory: total(replicas, "gpu_memory"),
    });
    this.#readings = this.#readings.filter((reading) => time - reading.time < LATENCY_SECONDS);
    this.#readings.push({ ...figures, time });
  }
}

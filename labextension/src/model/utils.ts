/** A model whose changes make views render again. */
export class Observable {
  /** Increases with each change. */
  version = 0;
  private listeners = new Set<() => void>();

  subscribe(listener: () => void): () => void {
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  notifyListeners(): void {
    this.version++;
    for (const listener of [...this.listeners]) listener();
  }
}

const sleep = (milliseconds: number) => new Promise(resolve => setTimeout(resolve, milliseconds));

/**
 * Returns a function that runs `task` immediately, and once more for any calls made meanwhile.
 * The interval grows with the duration of `task`, so that polling does not overload the host.
 */
export function throttle(task: () => Promise<void>, minIntervalMs: number): () => void {
  let isRunning = false;
  let isRequested = false;
  return async () => {
    isRequested = true;
    if (isRunning) return;
    isRunning = true;
    try {
      while (isRequested) {
        isRequested = false;
        const startTime = performance.now();
        await task();
        await sleep(
          Math.max(minIntervalMs, Math.min(performance.now() - startTime, 10 * minIntervalMs))
        );
      }
    } finally {
      isRunning = false;
    }
  };
}

export const getErrorMessage = (error: unknown): string =>
  error instanceof Error ? error.message : String(error);

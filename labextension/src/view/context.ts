import { createContext } from 'preact';
import { useContext, useEffect, useLayoutEffect, useReducer, useState } from 'preact/hooks';
import type { ArtifactInfo } from '../model/contracts.ts';
import type { SessionRef } from '../model/rows.ts';
import type { Run } from '../model/run.ts';
import { getErrorMessage, type Observable } from '../model/utils.ts';

/** The actions that require JupyterLab. `sourceElement` is an element of the calling view. */
export interface LabIntegration {
  openNotebook(run: Run, artifact: ArtifactInfo, title: string): Promise<void>;
  insertLoadCell(run: Run, artifact: ArtifactInfo, sourceElement: Element): Promise<void>;
  revealPath(path: string): Promise<void>;
}

export interface Controls {
  lab: LabIntegration | null;
  openSession(run: Run, id: string): void;
  requestStop(session: SessionRef): void;
  /** Runs `action` and displays its message or its error. Returns whether it succeeded. */
  runAction(action: () => Promise<string | void>): Promise<boolean>;
}

export const ControlsContext = createContext<Controls>(null!);
export const useControls = (): Controls => useContext(ControlsContext);

export function useForceUpdate(): [version: number, forceUpdate: () => void] {
  const [version, increment] = useReducer((count: number) => count + 1, 0);
  return [version, increment as () => void];
}

export function useSubscription(source: Observable | null): void {
  const [, forceUpdate] = useForceUpdate();
  useLayoutEffect(() => source?.subscribe(forceUpdate), [source]);
}

/** Renders again every second while `isEnabled`, and returns the number of ticks. */
export function useClockTick(isEnabled: boolean): number {
  const [tick, forceUpdate] = useForceUpdate();
  useEffect(() => {
    if (!isEnabled) return;
    const timer = setInterval(() => document.hidden || forceUpdate(), 1000);
    return () => clearInterval(timer);
  }, [isEnabled]);
  return tick;
}

/** Returns the latest value of `fetchValue`, which is retained while a newer one is fetched. */
export function useFetch<T>(
  fetchValue: () => Promise<T>,
  dependencies: unknown[]
): { value?: T; errorMessage?: string } {
  const [state, setState] = useState<{ value?: T; errorMessage?: string }>({});
  useLayoutEffect(() => {
    let isCurrent = true;
    fetchValue().then(
      value => isCurrent && setState({ value }),
      error =>
        isCurrent && setState(({ value }) => ({ value, errorMessage: getErrorMessage(error) }))
    );
    return () => void (isCurrent = false);
  }, dependencies);
  return state;
}

export function useSize(element: { current: HTMLElement | null }): [number, number] {
  const [size, setSize] = useState<[number, number]>([0, 0]);
  useLayoutEffect(() => {
    const updateSize = () => {
      const { clientWidth, clientHeight } = element.current!;
      if (clientWidth) setSize([clientWidth, clientHeight]);
    };
    const observer = new ResizeObserver(updateSize);
    observer.observe(element.current!);
    updateSize();
    return () => observer.disconnect();
  }, []);
  return size;
}

import type { Item, ProjectSummary } from './contracts.ts';
import { Run } from './run.ts';
import type { Server } from './server.ts';
import { Observable, getErrorMessage, throttle } from './utils.ts';

const MAX_RUNS = 10_000;

export class Project {
  /** Null until requested, because the request starts the project's host. */
  runs: Run[] | null = null;
  pending: Item[] = [];
  errorMessage: string | null = null;
  isRequested = false;
  summary: ProjectSummary;
  private catalog: Catalog;

  constructor(summary: ProjectSummary, catalog: Catalog) {
    this.summary = summary;
    this.catalog = catalog;
  }

  ensureLoaded(): void {
    if (!this.isRequested) this.refresh();
  }

  readonly refresh = throttle(async () => {
    this.isRequested = true;
    const { server } = this.catalog;
    const { path } = this.summary;
    try {
      const [summaries, pending] = await Promise.all([
        server.callOperation(path, 'runs', { limit: MAX_RUNS }),
        server.callOperation(path, 'pending', {})
      ]);
      this.runs = summaries.map(summary => {
        const run = this.catalog.getRun(path, summary.root.id);
        const pendingItems = pending.filter(item => item.root_id === run.id);
        run.applySummary(summary, pendingItems);
        return run;
      });
      this.pending = pending;
      this.errorMessage = null;
    } catch (error) {
      this.errorMessage = getErrorMessage(error);
    }
    this.catalog.notifyListeners();
  }, 250);
}

/** The server's projects and their runs. Every view on the page shares these objects. */
export class Catalog extends Observable {
  projects: Project[] = [];
  isLoaded = false;
  errorMessage: string | null = null;
  private runs = new Map<string, Run>();
  private projectPaths = new Map<string, Promise<string>>();
  readonly server: Server;

  constructor(server: Server) {
    super();
    this.server = server;
  }

  getRun(project: string, id: string): Run {
    const key = `${id} ${project}`;
    if (!this.runs.has(key)) this.runs.set(key, new Run(this.server, project, id));
    return this.runs.get(key)!;
  }

  /** Returns the run `id` from the first project of `directories` that has it, or null. */
  async findRun(directories: string[], id: string): Promise<Run | null> {
    for (const directory of directories) {
      try {
        if (!this.projectPaths.has(directory))
          this.projectPaths.set(directory, this.server.resolveProject(directory));
        const run = this.getRun(await this.projectPaths.get(directory)!, id);
        if (!run.isLoaded) await run.callOperation('show', { session: id });
        return run;
      } catch {
        this.projectPaths.delete(directory);
      }
    }
    return null;
  }

  watchProjects(): void {
    this.server.addChangeListener(({ project }) => {
      const changedProject = this.projects.find(candidate => candidate.summary.path === project);
      if (changedProject) changedProject.refresh();
      else this.refresh();
    });
    this.refresh();
  }

  readonly refresh = throttle(async () => {
    try {
      const previousProjects = new Map(
        this.projects.map(project => [project.summary.path, project])
      );
      this.projects = (await this.server.listProjects()).map(summary =>
        Object.assign(previousProjects.get(summary.path) ?? new Project(summary, this), { summary })
      );
      for (const project of this.projects) {
        if (project.summary.live || project.isRequested) project.refresh();
      }
      this.errorMessage = null;
    } catch (error) {
      this.errorMessage = getErrorMessage(error);
    }
    this.isLoaded = true;
    this.notifyListeners();
  }, 250);
}

// Generated from the Python contracts by `python labextension/generate_types.py`. Do not edit.

export interface Operations {
  open_session: { request: OpenSession; result: OpenedSession };
  lend_credentials: { request: LendCredentials; result: null };
  delegate: { request: Delegate; result: Results };
  retry: { request: Retry; result: Results };
  collect: { request: Collect; result: Results };
  progress: { request: WatchProgress; result: Progress };
  children: { request: Children; result: Results };
  stop_child: { request: StopChild; result: Results };
  send_message: { request: SendMessage; result: Delivery };
  messages: { request: ReadMessages; result: Message[] };
  delegation_stats: { request: DelegationStats; result: Stats };
  add_artifact: { request: AddArtifact; result: ArtifactInfo };
  get_artifact: { request: GetArtifact; result: ArtifactInfo };
  list_artifacts: { request: ListArtifacts; result: ArtifactInfo[] };
  open_mcp: { request: OpenMcp; result: McpAccess };
  revoke_mcp: { request: RevokeMcp; result: null };
  export: { request: Export; result: ExportSummary };
  rerun: { request: RerunExport; result: RerunResult };
  why: { request: TraceArtifact; result: Lineage };
  record_root: { request: RecordRoot; result: null };
  runs: { request: ListRuns; result: RunSummary[] };
  tree: { request: GetTree; result: Tree };
  show: { request: Show; result: SessionDetail };
  transcript: { request: ReadTranscript; result: Transcript };
  events: { request: ReadEvents; result: Events };
  pending: { request: ListPending; result: Item[] };
  decide: { request: Decide; result: Item };
  answer: { request: Answer; result: Item };
  status: { request: GetStatus; result: HostStatus };
  doctor: { request: Doctor; result: Diagnosis };
  remove_run: { request: RemoveRun; result: FreedCounts };
  gc: { request: CollectGarbage; result: FreedCounts };
  shutdown: { request: Shutdown; result: HostStatus };
  set_plan_mode: { request: SetPlanMode; result: PlanState };
  draft_plan: { request: DraftPlan; result: Results };
  propose_plan: { request: ProposePlan; result: Item };
  run_plan: { request: RunPlan; result: PlanResult };
  collect_plan: { request: CollectPlan; result: PlanResult };
  watch_workflow: { request: WatchWorkflow; result: WorkflowProgress };
  accept_partial: { request: AcceptPartial; result: PlanResult };
  stop_plan: { request: StopPlan; result: null };
  update_step: { request: UpdateStep; result: StepState[] };
  plan_state: { request: GetPlanState; result: PlanState };
  run_workers: { request: RunWorkers; result: TeamResult };
  collect_workers: { request: CollectWorkers; result: TeamResult };
}

export type AcceptPartial = Record<string, never>;

export interface AddArtifact {
  name?: string | null;
  format?: "frame" | "series" | "array" | "json" | null;
  description?: string | null;
  path: string;
  copy?: boolean;
}

export interface AddedFile {
  filename: string;
  artifact_id: string;
}

export interface Answer {
  item_id: string;
  text: string;
}

export interface Approval {
  id: string;
  kind: "permission" | "question" | "recovery" | "plan";
  root_id: string;
  session: string;
  session_name: string;
  title: string;
  action: Record<string, unknown>;
  status: "pending" | "approved" | "denied" | "answered" | "withdrawn";
  answer: string | null;
  created: number;
  decided: number | null;
  decided_through: string | null;
}

export interface ArtifactComparison {
  artifact: string | null;
  filename: string;
  verdict: "identical" | "equivalent" | "different" | "stale" | "copied" | "missing" | "new";
  differences: string[];
}

export interface ArtifactInfo {
  id: string;
  name: string;
  filename: string;
  version: number;
  kind: "file" | "folder";
  format: string | null;
  sha256: string;
  size: number;
  origin: "added" | "frozen" | "module" | "computed" | "authored" | "record";
  session_id: string;
  cell: number | null;
  created: number;
  by_reference: boolean;
  untrusted: boolean;
  description: string | null;
  path: string | null;
}

export interface ArtifactRecord {
  id: string;
  name: string;
  filename: string;
  version: number;
  kind: "file" | "folder";
  format: "frame" | "series" | "array" | "json" | null;
  sha256: string;
  size: number;
  origin: "added" | "frozen" | "module" | "computed" | "authored" | "record";
  session: string;
  cell: number | null;
  created: number;
  by_reference: boolean;
  untrusted: boolean;
  description: string | null;
  path: string | null;
  withheld: string | null;
  holds_result: boolean;
  kernel: string | null;
  seed: number | null;
  inputs: string[];
  sources: ValueSource[];
  plan: PlanStepLink | null;
  stale: boolean;
}

export interface AuthoredFile {
  filename: string;
  artifact_id: string | null;
}

export interface AuthoredStep {
  number: number | null;
  kind: "authored";
  artifact: string | null;
  filename: string;
  source: string;
}

export interface AwaitedChildrenInput {
  name: string | null;
  children: string[];
  variables: string[];
  many: boolean;
  keyed: boolean;
}

export interface AwaitedChildrenOutput {
  name: string | null;
  children: string[];
  variables: string[];
  many: boolean;
  keyed: boolean;
}

export interface Binding {
  artifact: string;
  filename: string;
  variable: string | null;
  extracted: boolean;
}

export interface Budget {
  turns?: number | null;
  seconds?: number | null;
  tokens?: number | null;
  cost_usd?: number | null;
  children?: number | null;
}

export interface CallerEnvironment {
  python: string;
  directory: string;
  sys_path?: string[];
  variables?: Record<string, string>;
}

export interface CanonicalOutput {
  path: string;
  artifact: string;
  replaced_id: string | null;
}

export interface Cell {
  source: string;
  status: "ok" | "error" | "interrupted" | "died";
  error: string | null;
  outputs: Record<string, unknown>[];
  execution_count: number | null;
  started: number;
  seconds: number;
  files: string[];
  failed_commands: string[];
  exited: boolean;
  truncated: boolean;
  displays: Record<string, number[]>;
  display_updates: Record<string, Record<string, unknown>>;
  widgets: Record<string, unknown>;
}

export interface CellStep {
  number: number | null;
  status: "ok" | "error" | "interrupted" | "died" | null;
  seconds: number;
  kind: "cell";
  source: string;
  may_fail: boolean;
  capture: boolean;
  result: boolean;
}

export interface ChildComparison {
  session: string;
  name: string;
  executed: boolean;
  verdict: "identical" | "equivalent" | "different" | "stale" | "failed";
  reason: string | null;
  differences: string[];
  artifacts: ArtifactComparison[];
  structured_output: unknown;
  structured_output_origin: "computed" | "typed" | null;
  response_stale: boolean;
  unsupported_numbers: string[];
}

export type Children = Record<string, never>;

export interface ClaimRecord {
  id: string;
  phase: string;
  track: string;
  version: number;
  session: string;
  issues: string[];
  artifacts: string[];
  workflow: string;
  status: "planned" | "running" | "passed" | "failed" | "blocked" | "skipped" | "superseded";
  stale: boolean;
}

export interface Collect {
  children?: string[] | null;
  timeout?: number | null;
}

export type CollectGarbage = Record<string, never>;

export interface CollectPlan {
  timeout?: number | null;
}

export interface CollectWorkers {
  run_id: string;
  timeout?: number | null;
}

export interface Confinement {
  mode: string;
  files: boolean;
  network: boolean;
  sockets: boolean;
  signals: boolean;
}

export interface Decide {
  item_id: string;
  approve: boolean;
  reason?: string | null;
}

export interface DecisionNote {
  kind: "decision";
  item_id: string;
  answer: string | null;
}

export interface Delegate {
  wait?: boolean;
  timeout?: number | null;
  requests: Record<string, unknown>[];
  policy?: "best_effort" | "fail_fast" | "quorum";
  quorum?: number | null;
  idempotency_key?: string | null;
  reuse?: boolean;
  environment?: CallerEnvironment | null;
}

export interface DelegateStep {
  number: number | null;
  kind: "delegate";
  children: string[];
  from_kernel: boolean;
}

export type DelegationStats = Record<string, never>;

export interface Delivery {
  outcome: "steered" | "queued" | "resumed" | "asked_user";
  note: string;
}

export interface Descriptor {
  name: string;
  adapter: string;
  agent: boolean;
  capabilities: string[];
  problem: string | null;
  priority: number;
  models: string[];
  families: string[];
  default_model: string | null;
  needs_model: boolean;
  efforts: string[];
  providers: string[];
}

export interface Diagnosis {
  host: HostStatus;
  confinement: Confinement;
  backends: Descriptor[];
  kernels: string[];
  capacity: Record<string, unknown>;
  limits: Record<string, number>;
}

export interface DirectoryChanges {
  removed: string[];
  created_directories: string[];
}

export interface Doctor {
  credentials?: Record<string, string>;
  environment?: CallerEnvironment | null;
}

export interface DraftPlan {
  request: Record<string, unknown>;
  idempotency_key?: string | null;
  environment?: CallerEnvironment | null;
}

export interface Environment {
  digest: string;
  kernel: string | null;
  language: string;
  language_version: string;
  platform: string;
  hash_seed: number | null;
  variables: Record<string, string>;
  packages: Package[];
}

export interface Event {
  id: number;
  type: string;
  time: number;
  root_id: string;
  session_id: string;
  data: Record<string, unknown>;
}

export interface Events {
  events: Event[];
  cursor: number;
}

export interface ExecutedCell {
  source: string;
  status: "ok" | "error" | "interrupted" | "died";
  error: string | null;
  outputs: Record<string, unknown>[];
  execution_count: number | null;
  started: number;
  seconds: number;
  files: string[];
  failed_commands: string[];
  exited: boolean;
  truncated: boolean;
  displays: Record<string, number[]>;
  display_updates: Record<string, Record<string, unknown>>;
  widgets: Record<string, unknown>;
  origin: number | null;
  formats: Record<string, string> | null;
}

export interface Export {
  path: string;
  children?: string[] | null;
  withhold?: string[];
  withhold_inputs?: boolean;
}

export interface ExportSummary {
  path: string;
  children: number;
  artifacts: number;
  withheld: string[];
  warnings: string[];
}

export interface Finding {
  track_id: string;
  session: string;
  round: number;
  source: "host" | "reviewer";
  kind: string;
  severity: "error" | "warning";
  message: string;
  resolved: boolean;
}

export interface FreedCounts {
  sessions: number;
  objects: number;
  bytes: number;
}

export interface GetArtifact {
  artifact_id: string;
}

export type GetPlanState = Record<string, never>;

export type GetStatus = Record<string, never>;

export interface GetTree {
  root_id: string;
  after?: number;
  timeout?: number;
}

export interface HostStatus {
  version: string;
  project: string;
  pid: number;
  active: number;
  pending: number;
}

export interface InputStep {
  number: number | null;
  kind: "input";
  artifact: string;
  filename: string;
  variable: string | null;
  child: string | null;
}

export interface Item {
  id: string;
  kind: "permission" | "question" | "recovery" | "plan";
  root_id: string;
  session_id: string;
  session_name: string;
  title: string;
  action: Record<string, unknown>;
  status: "pending" | "approved" | "denied" | "answered" | "withdrawn";
  answer: string | null;
  created: number;
  decided: number | null;
  decided_through: string | null;
}

export interface KeepStep {
  number: number | null;
  kind: "keep";
  artifact: string;
  filename: string;
}

export interface KernelRecord {
  id: string;
  environment: string;
  confinement: Confinement;
  placement: string;
  threads: number;
}

export interface LendCredentials {
  credentials: Record<string, string>;
}

export interface Lineage {
  artifact: string;
  manifest: Manifest;
}

export interface ListArtifacts {
  start?: number;
  limit?: number;
}

export type ListPending = Record<string, never>;

export interface ListRuns {
  limit?: number;
}

export interface Manifest {
  format: "osorch-export";
  format_version: number;
  digest: string;
  id: string;
  name: string;
  question: string | null;
  osorch_version: string;
  created: number;
  sessions: SessionRecord[];
  artifacts: ArtifactRecord[];
  environments: Record<string, Environment>;
  approvals: Approval[];
  plans: PlanVersionRecord[];
  steps: PlanStepRecord[];
  claims: ClaimRecord[];
  reviews: ReviewRecord[];
  rerun: Rerun | null;
  warnings: string[];
  files: Record<string, string>;
}

export interface MatrixRow {
  topic: string;
  status: "agreed" | "conflict" | "single";
  positions: Record<string, unknown>;
  adjudication: string | null;
}

export interface McpAccess {
  session_id: string;
  key: string;
  url: string | null;
}

export interface Message {
  id: number;
  sender_id: string;
  sender_name: string;
  kind: string;
  text: string;
}

export interface MessageNote {
  sender_id: string;
  sender_name: string;
  recipient_id: string;
  kind: string;
}

export interface Node {
  id: string;
  root_id: string;
  parent_id: string | null;
  depth: number;
  kind: "notebook" | "script" | "coordinator" | "child";
  name: string;
  state: State;
  role: string | null;
  backend: string | null;
  adapter: string | null;
  model: string | null;
  agent: boolean;
  agent_profile: string | null;
  permission_profile: "read_only" | "workspace" | "network";
  task_preview: string | null;
  seed: number | null;
  batch_id: string | null;
  attempt: number;
  retry_of: string | null;
  restarts: number;
  native_thread_id: string | null;
  capabilities: string[];
  created: number;
  started: number | null;
  ended: number | null;
  usage: Usage;
  spent: Record<string, number>;
  unreported: string[];
  budget: Record<string, number>;
  artifact_count: number;
  failure: string | null;
  collected: boolean;
  reused: boolean;
  revision: number;
}

export interface OpenMcp {
  over?: "http" | "jupyter" | "stdio";
}

export interface OpenSession {
  session_id?: string | null;
  kind?: "notebook" | "script" | "coordinator";
  name?: string | null;
  notebook?: string | null;
  fresh?: boolean;
  environment?: CallerEnvironment | null;
  budget?: Budget | null;
}

export interface OpenedSession {
  session: Node;
  project: string;
  credential_variables: string[];
  inputs: ArtifactInfo[];
}

export interface Package {
  name: string;
  version: string;
  manager: "pip" | "conda" | "r";
  build: string | null;
  editable: boolean;
}

export interface ParametersStep {
  number: number | null;
  status: "ok" | "error" | "interrupted" | "died" | null;
  seconds: number;
  kind: "parameters";
}

export interface PhaseView {
  id: string;
  name: string;
  status: "planned" | "running" | "ended";
  summary: string | null;
  tracks: TrackView[];
  team: TeamState | null;
}

export interface PlanChange {
  kind: "added" | "removed" | "changed";
  place: string;
  before: unknown;
  after: unknown;
}

export interface PlanLink {
  workflow: string;
  version: number;
  phase: string | null;
  track: string | null;
  steps: string[];
  reviews: string | null;
}

export interface PlanResult {
  status: "awaiting_approval" | "denied" | "approved" | "running" | "awaiting_coordinator" | "blocked" | "stopped" | "completed" | "partial" | "incomplete" | "failed";
  reason: string | null;
  version: number;
  results: Record<string, ResultInfo>;
  tracks: Record<string, "planned" | "running" | "passed" | "failed" | "blocked" | "skipped">;
  missing_outputs: string[];
  unresolved: Finding[];
  summaries: Record<string, string>;
  your_steps: StepState[];
  messages: Message[];
}

export interface PlanState {
  plan_mode: boolean;
  plan: WorkflowView | null;
  teams: WorkflowView[];
}

export interface PlanStepLink {
  workflow: string;
  phase: string;
  delegation: string;
  step: string | null;
}

export interface PlanStepRecord {
  id: string;
  title: string;
  description: string;
  status: "pending" | "running" | "completed" | "failed" | "skipped";
  note: string | null;
  reported: boolean;
  entry: number | null;
  workflow: string;
  phase: string;
  track: string;
  sessions: string[];
  artifacts: string[];
}

export interface PlanVersion {
  number: number;
  item_id: string;
  status: "pending" | "approved" | "denied" | "withdrawn";
  created: number;
  artifact_id: string;
  proposed_by: string;
  changes: PlanChange[];
}

export interface PlanVersionRecord {
  version: number;
  approval: string | null;
  status: "pending" | "approved" | "denied" | "withdrawn";
  created: number;
  workflow: string;
  title: string;
  plan: Record<string, unknown>;
  outcome: "awaiting_approval" | "denied" | "approved" | "running" | "awaiting_coordinator" | "blocked" | "stopped" | "completed" | "partial" | "incomplete" | "failed" | null;
  missing_outputs: string[];
  teams: Record<string, TeamRecord>;
}

export interface Progress {
  states: Record<string, number>;
  revision: number;
}

export interface ProjectSummary {
  path: string;
  name: string;
  folder: string | null;
  changed: number;
  live: boolean;
}

export interface PromptReason {
  reason: string;
}

export interface ProposePlan {
  plan: Record<string, unknown> | string;
  shared?: SharedInputs | null;
  base_version?: number | null;
  environment?: CallerEnvironment | null;
}

export interface ReadEvents {
  after?: number | null;
  root_id?: string | null;
  limit?: number;
  timeout?: number;
}

export interface ReadMessages {
  timeout?: number | null;
}

export interface ReadTranscript {
  session: string;
  start?: number;
  limit?: number;
  native?: boolean;
}

export interface ReceivedInput {
  artifact_id: string;
  filename: string;
  variable: string | null;
  extracted: boolean;
  child_id: string | null;
  connector: string | null;
  mirrors_project: boolean;
}

export interface RecordRoot {
  cells?: Record<string, string>;
  read?: string[];
  made?: string | null;
  awaited?: AwaitedChildrenInput | null;
}

export interface RemoveRun {
  root_id: string;
  along_with?: string[];
}

export interface Rerun {
  of: string;
  parameters: Record<string, unknown>;
  inputs: Record<string, string>;
  tolerance: ToleranceOutput;
  children: ChildComparison[];
  skipped: Record<string, string>;
  environment_differences: string[];
}

export interface RerunExport {
  path: string;
  output: string;
  parameters?: Record<string, unknown>;
  inputs?: Record<string, string>;
  tolerance?: ToleranceInput;
  allow_network?: boolean;
  fresh_env?: boolean;
  kernels?: Record<string, string>;
  environment?: CallerEnvironment | null;
}

export interface RerunResult {
  of: string;
  parameters: Record<string, unknown>;
  inputs: Record<string, string>;
  tolerance: ToleranceOutput;
  children: ChildComparison[];
  skipped: Record<string, string>;
  environment_differences: string[];
  path: string;
  warnings: string[];
}

export interface Resources {
  cpus: number | null;
  memory: number | null;
  gpus: number;
}

export interface RestartStep {
  number: number | null;
  kind: "restart";
}

export interface ResultInfo {
  child_session_id: string;
  name: string;
  status: "completed" | "failed" | "cancelled" | "running";
  state: State;
  response: string | null;
  structured_output: unknown;
  structured_output_satisfied: boolean | null;
  structured_output_origin: "computed" | "typed" | null;
  unsupported_numbers: string[];
  artifact_ids: string[];
  artifacts: ArtifactInfo[];
  notebook: ArtifactInfo | null;
  error: string | null;
  failure: string | null;
  warnings: string[];
  usage: Usage;
  seed: number | null;
  backend: string | null;
  model: string | null;
  attempt: number;
  reused: boolean;
  in_kernel: Record<string, string> | null;
}

export interface Results {
  results: ResultInfo[];
  messages: Message[];
}

export interface Retry {
  wait?: boolean;
  timeout?: number | null;
  children: string[];
  environment?: CallerEnvironment | null;
}

export interface Review {
  round: number;
  entries: number[];
  findings: Finding[];
  reviewer_id: string | null;
  verdict: "ACCEPT" | "REVISE" | "BLOCK" | null;
  corrected: boolean;
}

export interface ReviewRecord {
  round: number;
  entries: number[];
  findings: Finding[];
  session: string | null;
  verdict: "ACCEPT" | "REVISE" | "BLOCK" | null;
  corrected: boolean;
  claim: string;
  reviewed: string[];
  stale: boolean;
}

export type RevokeMcp = Record<string, never>;

export interface RunPlan {
  wait?: boolean;
  timeout?: number | null;
  retry?: boolean;
  environment?: CallerEnvironment | null;
}

export interface RunSummary {
  root: Node;
  states: Record<string, number>;
}

export interface RunWorkers {
  wait?: boolean;
  timeout?: number | null;
  worker_plan: Record<string, unknown> | string;
  overrides?: Record<string, unknown>;
  shared?: SharedInputs | null;
  idempotency_key?: string | null;
  environment?: CallerEnvironment | null;
}

export interface SendMessage {
  target: string;
  message: string;
  kind?: "steer" | "clarify" | "resume" | "report" | "question" | "coordinate" | null;
}

export interface SessionDetail {
  node: Node;
  result: ResultInfo | null;
  request: Record<string, unknown> | null;
  inputs: ArtifactInfo[];
  capabilities: string[];
  kernel: KernelRecord | null;
  items: Item[];
  idle_seconds: number | null;
}

export interface SessionRecord {
  response: string | null;
  structured_output: unknown;
  structured_output_satisfied: boolean | null;
  structured_output_origin: "computed" | "typed" | null;
  unsupported_numbers: string[];
  artifacts: string[];
  notebook_id: string | null;
  error: string | null;
  warnings: string[];
  kernel: KernelRecord | null;
  id: string;
  root_id: string;
  parent: string | null;
  depth: number;
  kind: "notebook" | "script" | "coordinator" | "child";
  name: string;
  state: State;
  role: string | null;
  backend: string | null;
  adapter: string | null;
  model: string | null;
  agent: boolean;
  agent_profile: string | null;
  permission_profile: "read_only" | "workspace" | "network";
  task_preview: string | null;
  seed: number | null;
  batch_id: string | null;
  attempt: number;
  retry_of: string | null;
  restarts: number;
  native_thread_id: string | null;
  capabilities: string[];
  created: number;
  started: number | null;
  ended: number | null;
  usage: Usage;
  spent: Record<string, number>;
  unreported: string[];
  budget: Record<string, number>;
  artifact_count: number;
  failure: string | null;
  collected: boolean;
  reused: boolean;
  revision: number;
  plan: PlanLink | null;
  task: string | null;
  context_summary: string | null;
  parameters: Record<string, unknown>;
  declared_parameters: string[];
  frozen_parameters: Record<string, ValueSource[]>;
  inputs: Binding[];
  output_schema: Record<string, unknown> | boolean | null;
  outputs: string[] | null;
  resources: Resources;
  environment: string | null;
  steps: (CellStep | ParametersStep | TextStep | AuthoredStep | InputStep | KeepStep | DelegateStep | RestartStep)[];
  not_replayed: string | null;
  caveats: string[];
  stale: string | null;
  response_stale: boolean;
  failed_in_rerun: boolean;
  notebook: string | null;
  notebook_code: string | null;
  record: string | null;
  replay_record: string | null;
}

export interface SetPlanMode {
  on: boolean;
}

export interface SharedInputs {
  files?: string[];
  artifact_ids?: string[];
  inputs?: Record<string, string>;
  parameters?: Record<string, unknown>;
}

export interface Show {
  session: string;
}

export interface Shutdown {
  force?: boolean;
}

export interface StartedChildren {
  children: string[];
  from_kernel: boolean;
}

export type State = "created" | "dispatching" | "running" | "waiting-permission" | "waiting-user" | "completed" | "failed" | "cancelled";

export interface Stats {
  states: Record<string, number>;
  total: number;
  running: number;
  queued: number;
  depth: number;
  limits: Record<string, number>;
  remaining_children: number;
  spent: Record<string, number>;
  unreported: string[];
  budget: Record<string, number>;
}

export interface StepState {
  id: string;
  title: string;
  description: string;
  status: "pending" | "running" | "completed" | "failed" | "skipped";
  note: string | null;
  reported: boolean;
  entry: number | null;
}

export interface StopChild {
  children: string[];
  reason?: string | null;
  descendants?: "stop" | "finish" | "keep";
}

export interface StopPlan {
  workflow?: string;
}

export interface SubmittedResult {
  origin: "computed" | "typed" | null;
  cell: number | null;
  value: unknown;
}

export interface TeamRecord {
  mode: "none" | "delegated_workers" | "review_swarm";
  adapter: "generic_prompt" | "codex_subagent" | "claude_cowork";
  policy: "synthesize_with_conflict_matrix" | "consensus_then_gaps" | "controller_adjudication";
  notes: string[];
  barrier: "ok" | "degraded" | "blocked" | null;
  verdict: "ACCEPT" | "REVISE" | "BLOCK" | null;
  conflict_matrix: MatrixRow[];
  gaps: string[];
  canonical: CanonicalOutput[];
  publication: "none" | "writing" | "written";
  merge_report_id: string | null;
  review_report_id: string | null;
  stale: boolean;
}

export interface TeamResult {
  run_id: string;
  status: "awaiting_approval" | "denied" | "approved" | "running" | "awaiting_coordinator" | "blocked" | "stopped" | "completed" | "partial" | "incomplete" | "failed";
  reason: string | null;
  barrier: "ok" | "degraded" | "blocked" | null;
  verdict: "ACCEPT" | "REVISE" | "BLOCK" | null;
  adapter: "generic_prompt" | "codex_subagent" | "claude_cowork";
  notes: string[];
  workers: WorkerPacket[];
  merge: ResultInfo | null;
  merge_report: string | null;
  review_report: string | null;
  conflict_matrix: MatrixRow[];
  unresolved: Finding[];
  canonical: CanonicalOutput[];
  messages: Message[];
}

export interface TeamState {
  mode: "none" | "delegated_workers" | "review_swarm";
  adapter: "generic_prompt" | "codex_subagent" | "claude_cowork";
  policy: "synthesize_with_conflict_matrix" | "consensus_then_gaps" | "controller_adjudication";
  notes: string[];
  barrier: "ok" | "degraded" | "blocked" | null;
  verdict: "ACCEPT" | "REVISE" | "BLOCK" | null;
  conflict_matrix: MatrixRow[];
  gaps: string[];
  canonical: CanonicalOutput[];
  publication: "none" | "writing" | "written";
  merge_report_id: string | null;
  review_report_id: string | null;
}

export interface TextStep {
  number: number | null;
  kind: "text";
  source: string;
}

export interface ToleranceInput {
  relative?: number;
  absolute?: number;
}

export interface ToleranceOutput {
  relative: number;
  absolute: number;
}

export interface TraceArtifact {
  artifact: string;
}

export interface TrackView {
  id: string;
  name: string;
  role: "track" | "worker" | "merge";
  owner: "child" | "coordinator";
  required: boolean;
  needs: string[];
  status: "planned" | "running" | "passed" | "failed" | "blocked" | "skipped";
  session_id: string | null;
  issues: string[];
  steps: StepState[];
  reviews: Review[];
}

export interface Transcript {
  entries: ({ number: number; kind: "kernel"; time: number; text: string | null; data: KernelRecord; native: unknown; } | { number: number; kind: "cell"; time: number; text: string | null; data: ExecutedCell; native: unknown; } | { number: number; kind: "authored"; time: number; text: string | null; data: AuthoredFile; native: unknown; } | { number: number; kind: "added"; time: number; text: string | null; data: AddedFile; native: unknown; } | { number: number; kind: "input"; time: number; text: string | null; data: ReceivedInput; native: unknown; } | { number: number; kind: "delegated"; time: number; text: string | null; data: StartedChildren; native: unknown; } | { number: number; kind: "awaited"; time: number; text: string | null; data: AwaitedChildrenOutput; native: unknown; } | { number: number; kind: "result"; time: number; text: string | null; data: SubmittedResult; native: unknown; } | { number: number; kind: "directory_changes"; time: number; text: string | null; data: DirectoryChanges; native: unknown; } | { number: number; kind: "prompt"; time: number; text: string | null; data: PromptReason; native: unknown; } | { number: number; kind: "note"; time: number; text: string | null; data: MessageNote | DecisionNote; native: unknown; } | { number: number; kind: "message" | "reasoning" | "plan" | "tool_start" | "tool_update" | "tool_end" | "permission" | "usage" | "warning" | "error" | "completed"; time: number; text: string | null; data: Record<string, unknown>; native: unknown; })[];
  next: number;
  more: boolean;
  running_cell: Cell | null;
}

export interface Tree {
  nodes: Node[];
  pending: Item[];
  revision: number;
}

export interface UpdateStep {
  step_id: string;
  status?: "running" | "completed" | "failed" | "skipped";
  note?: string | null;
}

export interface Usage {
  turns: number;
  seconds: number;
  input_tokens: number | null;
  output_tokens: number | null;
  cost_usd: number | null;
  children: number;
}

export interface ValueSource {
  kind: "file" | "artifact" | "session" | "sessions";
  reference: string;
  sha256: string | null;
  key: string | null;
  changed: boolean;
}

export interface WatchProgress {
  children: string[];
  timeout?: number;
}

export interface WatchWorkflow {
  workflow?: string;
  timeout?: number | null;
}

export interface WorkerPacket {
  run_id: string;
  worker_id: string;
  controller_runtime: string | null;
  platform_adapter: "generic_prompt" | "codex_subagent" | "claude_cowork";
  task_id: string | null;
  paper_type: string | null;
  topic: string | null;
  goal: string | null;
  functional_role: string | null;
  required_skills: string[];
  required_mcp: string[];
  allowed_artifacts: string[];
  forbidden_artifacts: string[];
  artifacts_read: string[];
  artifacts_written: string[];
  warnings: string[];
  blocking_issues: string[];
  status: "planned" | "running" | "passed" | "failed" | "blocked" | "skipped";
  confidence: string | null;
  result: ResultInfo | null;
}

export interface WorkflowProgress {
  goes_on: boolean;
  tracks: Record<string, number>;
}

export interface WorkflowView {
  id: string;
  status: "awaiting_approval" | "denied" | "approved" | "running" | "awaiting_coordinator" | "blocked" | "stopped" | "completed" | "partial" | "incomplete" | "failed";
  reason: string | null;
  version: number;
  plan: Record<string, unknown>;
  text: string;
  versions: PlanVersion[];
  diff: string;
  pending: Item | null;
  phases: PhaseView[];
  missing_outputs: string[];
  unresolved: Finding[];
}

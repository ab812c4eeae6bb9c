"""The commands that use a cluster's Jobs API."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from wsod.cli import commands
from wsod.cli.arguments import Assignments, DataOverride, Out, Recipe, Spec, parse_settings
from wsod.cli.printing import print_fields
from wsod.errors import WsodError
from wsod.runtime import jobs

app = Typer(help="A cluster's jobs.", no_args_is_help=True, rich_markup_mode=None)
Dashboard = Annotated[str | None, Option(help="Ray's dashboard. Default: RAY_ADDRESS.")]
JobId = Annotated[str, Argument(metavar="JOB", help="As submit printed it.")]


def submit_job(
    spec: Spec,
    settings: Assignments = None,
    address: Dashboard = None,
    data: DataOverride = None,
    out: Annotated[str | None, Option(help="Default: runs/NAME in WSOD_HOME.")] = None,
    recipe: Recipe = None,
    detach: Annotated[bool, Option("--detach", help="Print the job's id and return.")] = False,
) -> None:
    """Send a job or sweep to a Ray cluster, follow its log, and exit with its status."""
    from wsod.config.job_file import find_job_file, read_job

    content = read_job(spec, data, recipe, parse_settings(settings)).model_dump(mode="json")
    with jobs.connect_job_client(address) as client:
        job_id = jobs.submit_job(client, find_job_file(spec).stem, content, out)
    print(job_id, flush=True)
    if not detach:
        follow_logs(job_id, address)


@app.command("list")
def list_jobs(address: Dashboard = None) -> None:
    """List a cluster's jobs, the newest last."""
    with jobs.connect_job_client(address) as client:
        submitted = [job for job in client.list_jobs() if job.submission_id]
    submitted.sort(key=lambda job: job.start_time)
    print_fields({job.submission_id: job.status.value.lower() for job in submitted})


@app.command("logs")
def follow_logs(job_id: JobId, address: Dashboard = None) -> None:
    """Follow a job's log, and exit with its status. Ctrl-C leaves the job running."""
    with jobs.connect_job_client(address) as client:
        if (status := jobs.follow_job(client, job_id)) != "succeeded":
            raise WsodError(f"the job {job_id} {status}")


@app.command("stop")
def stop_job(job_id: JobId, address: Dashboard = None) -> None:
    """Stop a job. Submitting it again resumes it."""
    with jobs.connect_job_client(address) as client:
        print("stopping" if client.stop_job(job_id) else "it had already ended")


@app.command("run")
def run_job_file(context: Context, spec: Spec, out: Out = None) -> None:
    """Run a job file here, as a cluster's head does."""
    from wsod.config.job_file import JobSpec, find_job_file, read_job
    from wsod.config.recipes import format_override
    from wsod.runtime.capacity import check_job_requirements
    from wsod.runtime.cluster import connect_ray
    from wsod.storage import get_cache_directory
    from wsod.storage.outputs import choose_run_directory

    job, name = read_job(spec), find_job_file(spec).stem
    out = out or str(choose_run_directory(job.data, name=name, parent=get_cache_directory()))
    if not isinstance(job, JobSpec):
        commands.run_sweep(spec, out=out)
        return
    settings = [f"{key}={format_override(value)}" for key, value in job.settings.items()]
    with connect_ray():
        check_job_requirements(
            gpus=job.gpus, workers=job.workers, data=job.data, output_directory=out
        )
        match job.command:
            case "run":
                commands.run_recipe(context, job.data, settings, out, job.recipe, job.workers)
            case "pretrain":
                commands.pretrain_encoder(job.data, settings, out, job.workers)
            case "localize":
                commands.localize_objects(job.data, settings, out)

from .analysis import AnalysisOptions as AnalysisOptions
from .builder import build_report as build_report
from .directory import ReportDirectory as ReportDirectory
from .directory import open_report_directory as open_report_directory
from .document import Report as Report
from .runs import Run as Run
from .runs import name_results_files as name_results_files
from .runs import validate_run_names as validate_run_names
